"""The rule of an op that has a formula, and of its backward op."""

from __future__ import annotations

from paddle_ext._pir.dataflow import Node
from paddle_ext_codegen.formula.graph import Formula

from .factors import FittedRule, checked


def of_formula(node: Node, formula: Formula) -> FittedRule:
    """The rows may be cut. So may the last axis, if the formula treats each element alone."""
    whole = None if formula.is_elementwise else 1
    dims = [  # counted from the right, as broadcasting aligns them
        tuple(None if i == whole else f"d{i}" for i in range(len(x.shape), 0, -1))
        for x in (*node.operands, *node.results)
    ]
    summed = {factor for each in dims for factor in each if factor} if node.is_gradient else ()
    return checked(node, dims, summed)
