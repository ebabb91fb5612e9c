"""How each op may be cut: the factors of its operands and results.

The rule of one of Paddle's ops is a function in `paddle_ops.py` or `classes.py`. That of ours or a
user's is the `sharding` key of its entry in ops.yaml, or follows from its formula. If the op must
also be changed to work on a piece, as a reshape must, add that to `emit/`.
"""

from __future__ import annotations

import functools

from paddle_ext._pir import facts
from paddle_ext._pir.dataflow import Node
from paddle_ext_codegen.spec import sharding_rule

from . import classes, factors, paddle_ops  # noqa: F401 (they fill RULES)
from .by_name import RULES
from .factors import FittedRule, UnfitError
from .formula import of_formula

Rules = dict[Node, FittedRule]

_parse = functools.cache(sharding_rule.parse)


def rule_of(node: Node) -> FittedRule:
    """An op that has none, or does not fit its own, is replicated with a note that says why."""
    if facts.is_random(node.op) and not seed_operand(node) and node.kind != "ext_draw_dropout":
        if any(tensor.dtype.startswith("complex") for tensor in node.results):
            raise NotImplementedError(f"cannot share the complex draw of {node.kind} among ranks")
        return factors.replicated(node, "it is random, so all ranks take one draw", drawn=True)
    try:
        if (schema := facts.schema(node.op)) and schema.sharding:
            return factors.fitted(node, _parse(schema.sharding))
        if formula := facts.formula(node.op):
            return of_formula(node, formula)
        if rule := RULES.get(node.forward_kind):
            return rule(node)
    except UnfitError as reason:
        return factors.replicated(node, str(reason))
    # Constants and arithmetic on sizes have nothing to shard.
    trivial = node.kind in ("assign_value_", "full_with_tensor") or all(
        tensor.shape in ((), (1,)) for tensor in node.operands
    )
    return factors.replicated(node, "" if trivial else "it has no sharding rule")


def seed_operand(node: Node) -> str | None:
    """For an op with dropout, where it takes the seed by which we make its replicas agree."""
    if node.draws_mask:
        name, is_users = "seed_tensor", node.attrs["fix_seed"]
    elif node.kind in ("flash_attn", "flashmask_attention") and facts.is_random(node.op):
        name, is_users = "fixed_seed_offset", node.attrs["rng_name"]
    elif node.kind == "ext_attention_dropout":
        name, is_users = "seed_tensor", False
    else:
        return None
    return None if is_users or node.slots[name].tensors else name
