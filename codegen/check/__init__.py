"""Checks the model and resolves its names into a library (resolved.py), from library.py."""
