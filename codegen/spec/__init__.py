"""Reads spec files into a model, and prints it back. Nothing here resolves a name."""
