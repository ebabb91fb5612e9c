"""Writes the steps as one rank's program."""
