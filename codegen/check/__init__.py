"""Resolves the names in a spec's model, and checks that code can be generated from it."""
