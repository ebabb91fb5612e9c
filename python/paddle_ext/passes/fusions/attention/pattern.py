"""The spellings of attention."""

from paddle_ext._pir.match.patterns import (
    ANY_NUMBER,
    ANYTHING,
    Pattern,
    Step,
    constant,
    either,
    miss,
    op,
    operand,
    tensor,
)


def _transposed(x: Pattern) -> Pattern:
    return either(op("transpose", x, perm=ANYTHING), x)


def _scaled(x: Pattern) -> Pattern:
    return either(x * ANY_NUMBER, x / ANY_NUMBER, x)


def _repeated(x: Pattern) -> Pattern:
    """`routes` checks the axes and sizes that these steps leave open."""
    apart = Step("unsqueeze", (x, ANYTHING))
    copies = either(Step("expand", (apart, ANYTHING)), Step("tile", (apart, ANYTHING)))
    merged = either(Step("flatten", (copies,)), Step("reshape", (copies, ANYTHING)))
    return either(merged, Step("repeat_interleave", (x,)))


def _grouped(x: Pattern) -> Pattern:
    return either(
        _transposed(either(x, _repeated(x))), _repeated(op("transpose", x, perm=ANYTHING))
    )


def _product(a: Pattern, b: Pattern) -> Pattern:
    return either(
        op("matmul", a, b, transpose_x=ANYTHING, transpose_y=ANYTHING),
        op("bmm", a, b),
        op("einsum", [a, b], equation=ANYTHING),
    )


hidden, added = constant("masked_score"), operand("mask")
allowed, forbidden = operand("condition"), operand("exclusion")
queries = _scaled(_transposed(_scaled(tensor("q"))))
keys = _transposed(_scaled(_grouped(tensor("k"))))
scores = _scaled(_product(queries, keys))
masked = either(
    scores,
    scores + op("triu", hidden, diagonal=1),
    scores + added,
    op("where", allowed, scores, hidden),
    op("where", forbidden, hidden, scores),
    op("masked_fill", scores, forbidden, hidden),
    miss(scores + added + ANYTHING, "it adds two masks; add their sum"),
)
weights = op("softmax", masked, axis=-1)
dropped = op(
    "dropout",
    weights,
    None,
    constant("rate"),
    is_test=ANYTHING,
    mode="upscale_in_train",
    seed=ANYTHING,
    fix_seed=False,
)
PATTERN = _transposed(_product(either(dropped, weights), _grouped(tensor("v"))))
