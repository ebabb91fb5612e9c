"""The ranks that train together, and which of them hold what of a model."""
