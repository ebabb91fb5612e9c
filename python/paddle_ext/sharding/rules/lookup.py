"""Finds each op's rule.

It takes the nodes of a graph, and leaves a rule for each, fitted to its shapes. An op that has none
or does not fit its own gets one that replicates it, with a note that says why.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from paddle_ext._pir import facts
from paddle_ext._pir.dataflow import Node
from paddle_ext_codegen.spec import sharding_rule

from . import factors
from .factors import Rule, UnfitError
from .paddle_ops import RULES

Rules = dict[Node, Rule]

_parse = functools.cache(sharding_rule.parse)


def find_rules(nodes: Iterable[Node]) -> Rules:
    return {node: rule_of(node) for node in nodes if not node.is_input}


def rule_of(node: Node) -> Rule:
    if facts.is_random(node.op) and not takes_our_seed(node):
        if any(tensor.dtype.startswith("complex") for tensor in node.results):
            raise NotImplementedError(f"cannot share the complex draw of {node.kind} among ranks")
        return factors.replicated(node, "it is random, so all ranks take one draw", drawn=True)
    try:
        if (schema := facts.schema(node.op)) and schema.sharding:
            return factors.fitted(node, _parse(schema.sharding))
        if maker := RULES.get(node.forward_kind):
            return maker(node)
    except UnfitError as reason:
        return factors.replicated(node, str(reason))
    # Constants and arithmetic on sizes have nothing to shard.
    trivial = node.kind == "assign_value_" or all(
        tensor.shape in ((), (1,)) for tensor in node.operands
    )
    return factors.replicated(node, "" if trivial else "it has no sharding rule")


def takes_our_seed(node: Node) -> bool:
    """Whether this is a dropout whose replicas we can make agree, by giving them one seed."""
    return node.draws_mask and not (node.attrs["fix_seed"] or node.slots["seed_tensor"].tensors)


def show_rules(rules: Rules) -> str:
    return "\n".join(f"{node}: {rule.note or rule}" for node, rule in rules.items())
