"""Stage 1: finds each op's rule."""

from __future__ import annotations

import functools

from paddle_ext._dispatch import schemas
from paddle_ext._pir import facts
from paddle_ext_codegen.spec import sharding_rule

from ..graph import Graph, Node
from . import factors
from .factors import Rule, UnfitError
from .stock import RULES, forward_kind

Rules = dict[Node, Rule]

_parse = functools.cache(sharding_rule.parse)


def find(graph: Graph) -> Rules:
    return {node: rule_of(node) for node in graph.nodes if not node.is_source}


def rule_of(node: Node) -> Rule:
    if facts.is_random(node.op) and not takes_our_seed(node):
        if any(tensor.dtype.startswith("complex") for tensor in node.results):
            raise NotImplementedError(f"cannot share the complex draw of {node.kind} among ranks")
        return factors.replicated(node, "it is random, so all ranks take one draw", drawn=True)
    try:
        if (schema := schemas.get(node.op.name())) and schema.sharding:
            return factors.fitted(node, _parse(schema.sharding))
        if maker := RULES.get(forward_kind(node)):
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
    if node.kind != "dropout" or node.attrs["is_test"]:
        return False
    return not node.attrs["fix_seed"] and not node.slots["seed_tensor"].tensors


def show(rules: Rules) -> str:
    return "\n".join(f"{node}: {rule.note or rule}" for node, rule in rules.items())
