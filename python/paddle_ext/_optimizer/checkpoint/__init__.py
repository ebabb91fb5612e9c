"""Saves and restores a `Run`: as a folder that loads on any number of ranks, or as a dict.

docs/reference/checkpoints.md gives the formats.
"""
