"""Reads spec files into a model (model.py), from reader.py. Nothing here resolves a name."""
