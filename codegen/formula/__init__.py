"""The language of an op's `compute` key, and what follows from a formula.

parser.py reads the text into the graph of graph.py, and lengths.py relates its last axes.
derivative.py makes the graph of the backward op, and evaluate.py computes either with NumPy.
"""
