"""Runs a function from traces of it, wherever a trace computes what eager mode does."""
