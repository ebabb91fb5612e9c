"""What a spec says about an op's behaviour: its traits and its tag."""

from __future__ import annotations

from ..spec import model
from ..spec.errors import Problems
from ..spec.model import has

SIDE_EFFECT = "pir::SideEffectTrait"
FORWARD_ONLY = "paddle::dialect::ForwardOnlyTrait"
COLLECTIVE = "paddle_ext::CollectiveTrait"
OPTIMIZER = "paddle_ext::OptimizerTrait"
OUR_TRAITS = (COLLECTIVE, OPTIMIZER)  # which PIR does not know
# Promises to Paddle's optimiser. Without them it only does less.
HINT_TRAITS = (
    "pir::BinaryElementWiseTrait",
    "pir::UnaryElementWiseTrait",
    "pir::ImmutableLayoutTrait",
    "pir::SameOperandsAndResultTypeTrait",
    "pir::SameOperandsAndResultShapeTrait",
    "pir::SameOperandsAndResultElementTypeTrait",
    "paddle::dialect::CustomVjpTrait",
)
TRAITS = (SIDE_EFFECT, FORWARD_ONLY, *OUR_TRAITS, *HINT_TRAITS)
TAGS = PURE, RANDOM = "pure", "random"


def tag_of(spec: model.Op, problems: Problems) -> str | None:
    """None promises nothing. A backward op's `seed` only repeats its forward op's draw."""
    attributes = [attribute.name for attribute in spec.signature.attributes]
    seeded = "seed" in attributes and not spec.forward
    against = {
        f"is tagged {RANDOM}": has(spec.tags, RANDOM),
        "has a 'seed', which makes it random": seeded,
        "communicates": has(spec.traits, COLLECTIVE) or "ring_id" in attributes,
        "has no output": not spec.signature.outputs,
        f"has {SIDE_EFFECT}": has(spec.traits, SIDE_EFFECT),
    }
    for tag in (tag for tag in spec.tags if tag.value == PURE):
        if reason := next((reason for reason, holds in against.items() if holds), None):
            problems.add(tag.where, f"'{spec.name}' {reason}, so it cannot be {PURE}; remove one")
    if seeded or has(spec.tags, RANDOM):
        return RANDOM
    return PURE if has(spec.tags, PURE) else None
