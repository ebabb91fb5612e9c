"""Runs a rank's program, and keeps its part of the stored tensors."""
