"""Writes a checked library of ops as C++ and Python."""
