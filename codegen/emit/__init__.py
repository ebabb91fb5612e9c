"""Writes a checked library as C++ and Python, from generate.py. Nothing here refuses a spec."""
