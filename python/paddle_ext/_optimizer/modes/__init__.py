"""The step in dygraph and in a static graph."""
