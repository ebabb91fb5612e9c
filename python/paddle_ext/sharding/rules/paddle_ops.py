"""The rules of Paddle's own ops, and of those of ours that a spec's rule cannot describe."""

from __future__ import annotations

import dataclasses

from paddle_ext._pir.dataflow import Node
from paddle_ext._pir.facts import kinds

from ..mesh import Shape
from . import reshapes
from .by_name import (
    axes_in,
    constant,
    following,
    letters,
    named,
    rule_for,
    same_size,
    shape_of,
    without,
)
from .factors import Dims, FittedRule, UnfitError, checked

_ELEMENTWISE = """abs acos acosh add add_n asin asinh assign atan atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor cast ceil celu clip cos cosh divide dropout elementwise_pow elu equal erf
    exp expm1 floor floor_divide fmax fmin full_like gelu greater_equal greater_than hardshrink
    hardsigmoid hardswish hardtanh isfinite isinf isnan leaky_relu less_equal less_than log log10
    log1p log2 logical_and logical_not logical_or logical_xor logit logsigmoid masked_fill maximum
    minimum mish multiply not_equal pow reciprocal relu relu6 remainder round rsqrt scale selu
    share_data sigmoid sign silu sin sinh softplus softshrink softsign sqrt square subtract swish
    tan tanh tanh_shrink trunc where"""
_UPDATED = ("param", "grad", "master_param", "moment1", "moment2", "moment2_max", "velocity")
_ATTENTION_EXTRAS = kinds(
    "cu_seqlens_q cu_seqlens_k causal_diagonal seqlen_k q_v_ q_descale_ k_descale_ v_descale_"
)
_COMBINERS = {
    **dict.fromkeys(("sum", "nansum", "mean"), "sum"),
    **dict.fromkeys(("max", "amax", "any"), "max"),
    **dict.fromkeys(("min", "amin", "all"), "min"),
}


def _alike(node: Node, dims: Dims) -> FittedRule:
    names = kinds("x y out X Out mask")
    return named(node, dict.fromkeys(names, dims))


@rule_for(_ELEMENTWISE)
def _elementwise(node: Node) -> FittedRule:
    if node.op.has_attr("axis") and node.attrs["axis"] != -1:
        raise UnfitError("it broadcasts from an axis")
    dims = letters(len(shape_of(node, "out", "x")))
    names: tuple[str, ...] = ("x", "y", "out", "inputs", "condition", "mask")
    names += ("value",) * (node.forward_kind == "masked_fill")
    return named(node, dict.fromkeys(names, dims), broadcast=True)


@rule_for("sgd momentum adam adamw")
def _update(node: Node) -> FittedRule:
    dims = dict.fromkeys(_UPDATED, letters(len(shape_of(node, "param"))))
    return named(node, dims, unaffected=("beta1_pow_out", "beta2_pow_out"))


@rule_for("matmul bmm ext_product")
def _matmul(node: Node) -> FittedRule:
    shapes = {name: shape_of(node, name) for name in "xy"}
    x, y = map(len, shapes.values())
    batch = letters(max(x, y, 2) - 2, prefix="b")

    def operand(ndim: int, matrix: Dims, transposed: str) -> Dims:
        matrix = matrix[::-1] if node.attrs.get(transposed) else matrix
        return ("k",) if ndim == 1 else (*batch, *matrix)[-ndim:]

    dims = {
        "x": operand(x, ("i", "k"), "transpose_x"),
        "y": operand(y, ("k", "j"), "transpose_y"),
        "out": (*batch, *["i"] * (x > 1), *["j"] * (y > 1)),
        "bias": ("j",),
    }
    inner = (shape[dims[name].index("k")] for name, shape in shapes.items())
    return _with_bias(node, named(node, dims, ["k"], divisors=same_size("k", *inner)))


def _with_bias(node: Node, rule: FittedRule) -> FittedRule:
    """The ranks that share the inner dimension each compute all of the bias's gradient."""
    slot = node.slots.get("bias_grad") or node.slots.get("bias@GRAD")
    return dataclasses.replace(rule, unsummed=[(t, "k") for t in slot.tensors] if slot else ())


@rule_for("einsum")
def _einsum(node: Node) -> FittedRule:
    """What it keeps for its gradient stays on each rank, so the rule leaves that out."""
    if node.is_gradient:
        forward = node.operands[0].producer
        if forward is None or forward.kind != "einsum":
            raise UnfitError("its forward op is not in the program")
        rule, kept = _einsum(forward), [None] * (len(node.operands) - 1)
        wanted = zip(node.results, rule.operands, strict=True)
        gradients = [dims if tensor.dtype else None for tensor, dims in wanted]
        return following(node, forward, [*kept, rule.results[0], *gradients])
    left, arrow, out = node.attrs["equation"].partition("->")
    if not arrow or "." in left:
        raise UnfitError("its equation does not name every dimension")
    terms = [*left.split(","), out]
    diagonals = {letter for term in terms for letter in term if term.count(letter) > 1}
    dims = [tuple(None if letter in diagonals else letter for letter in term) for term in terms]
    saved = node.results[1:]
    return checked(node, [*dims, *[None] * len(saved)], set(left) - set(out), unaffected=saved)


@rule_for("linear_v2 fused_gemm_epilogue")
def _linear(node: Node) -> FittedRule:
    attrs = node.attrs
    activation = attrs.get("activation", attrs.get("activation_grad", "none"))
    if attrs.get("trans_x") or activation != "none":
        raise UnfitError("it transposes its input, or has an activation")
    rows = letters(len(shape_of(node, "out")) - 1)
    weight = ("j", "k") if attrs.get("transpose_weight") or attrs.get("trans_y") else ("k", "j")
    x, out = (*rows, "k"), (*rows, "j")
    dims = {"input": x, "x": x, "weight": weight, "y": weight, "bias": ("j",), "out": out}
    inner = (
        shape_of(node, "input", "x")[-1:] + shape_of(node, "weight", "y")[weight.index("k") :][:1]
    )
    return _with_bias(
        node, named(node, dims, ["k"], divisors=same_size("k", *inner), broadcast=True)
    )


@rule_for("flash_attn flash_attn_v3 flashmask_attention memory_efficient_attention")
def _attention(node: Node) -> FittedRule:
    for name in node.slots:
        if name in _ATTENTION_EXTRAS and node.slots[name].tensors:
            raise UnfitError(f"its rule does not cover {name}")
    heads, divisors = _heads(shape_of(node, "q", "query"), shape_of(node, "k", "key"))
    tokens, scores = ("b", None, heads, None), ("b", heads, None, None)
    dims: dict[str, Dims] = {
        **dict.fromkeys(("q", "k", "v", "out", "query", "key", "value", "output"), tokens),
        **dict.fromkeys(("attn_mask", "bias", "startend_row_indices", "softmax"), scores),
        "softmax_lse": scores[:3],
    }
    # Each rank keeps its own of these for the gradient, which must so work on the same pieces.
    saved = ("seed_offset", "seed_and_offset", "logsumexp")
    rule = named(node, dims, divisors=divisors, unaffected=saved)
    if not node.is_gradient:
        return rule
    (sums,) = (node.slots.get("softmax_lse") or node.slots["logsumexp"]).tensors
    if sums.producer is None or sums.producer.kind != node.forward_kind:
        raise UnfitError("its forward op is not in the program")
    return dataclasses.replace(rule, cut_like=sums.producer)


@rule_for("ext_attention ext_attention_dropout")
def _tiled_attention(node: Node) -> FittedRule:
    """Ours, but a spec's rule cannot say how grouped heads divide."""
    axes = dict(zip(("q", "k", "v", "out"), node.attrs["head_axes"], strict=True))
    queries, keys = ((0, 0, shape_of(node, name)[axes[name]], 0) for name in "qk")
    heads, divisors = _heads(queries, keys) if keys[2] > 0 else (None, {})
    scores, tokens = ("b", heads, None, None), ("b", None, heads, None)
    dims: dict[str, Dims] = {name: scores if axis == 1 else tokens for name, axis in axes.items()}
    dims |= {"mask": scores, "kept": scores}
    return named(node, dims, divisors=divisors, broadcast=True)


def _heads(queries: Shape, keys: Shape) -> tuple[str | None, dict[str, int]]:
    """Their factor and its divisor: queries that share a head of keys must stay on its rank."""
    if queries[2] == keys[2] or keys[2] == 1:
        return "h", {}
    return ("h", {"h": keys[2]}) if min(queries[2], keys[2]) > 0 else (None, {})


@rule_for("fused_rotary_position_embedding")
def _rotary(node: Node) -> FittedRule:
    if node.attrs["time_major"]:
        raise UnfitError("its first dimension is not the batch")
    queries = shape_of(node, "out_q")
    keys = next((t.shape for t in node.results if t.shape != queries), queries)
    heads, divisors = _heads(queries, keys) if keys[2] != 1 else (None, {})
    dims: dict[str, Dims] = {"position_ids": ("b", None)}
    dims |= {side + name: ("b", None, heads, None) for name in "qkv" for side in ("", "out_")}
    if any(len(table.shape) == 4 for table in node.slots["sin"].tensors):
        dims |= dict.fromkeys(("sin", "cos"), ("b", None, None, None))
    return named(node, dims, divisors=divisors)


@rule_for("sum nansum mean max min any all amax amin prod var std argmax argmin")
def _reduction(node: Node) -> FittedRule:
    kind, ndim = node.forward_kind, len(shape_of(node, "x"))
    everything = node.attrs.get("reduce_all") or node.attrs.get("flatten")
    axes = (not everything and axes_in(node, ndim)) or list(range(ndim))
    combiner = _COMBINERS.get(kind)
    if combiner != "sum" and node.is_gradient:
        combiner = None  # the gradient is shared out among ties, which no rank can count alone
    if kind == "mean" and not node.results[0].floating:
        combiner = None
    x = letters(ndim, whole=() if combiner else axes)
    out = letters(ndim, whole=axes) if len(shape_of(node, "out")) == ndim else without(x, axes)
    reduced = [x[axis] for axis in axes if ndim]
    return named(node, {"x": x, "out": out}, reduced, combiner or "sum")


@rule_for("squared_l2_norm")
def _sum_of_squares(node: Node) -> FittedRule:
    x = letters(len(shape_of(node, "x")))
    return named(node, {"x": x}, x)


@rule_for("cumsum concat split split_with_num flip")
def _along_an_axis(node: Node) -> FittedRule:
    if node.attrs.get("flatten"):
        raise UnfitError("it flattens its input")
    ndim = len(shape_of(node, "x", "out"))
    return _alike(node, letters(ndim, whole=axes_in(node, ndim)))


@rule_for("tril triu fused_softmax_mask fused_softmax_mask_upper_triangle")
def _on_matrices(node: Node) -> FittedRule:
    return _alike(node, (*letters(len(shape_of(node, "x", "X")) - 2), None, None))


@rule_for("swiglu")
def _swiglu(node: Node) -> FittedRule:
    ndim = len(shape_of(node, "x"))
    halved = [] if node.slots["y"].tensors else [ndim - 1]
    return _alike(node, letters(ndim, whole=halved))


@rule_for("layer_norm rms_norm fused_rms_norm_ext")
def _norm(node: Node) -> FittedRule:
    shape = shape_of(node, "x")
    weight: Dims = (None,) * len(node.attrs.get("normalized_shape") or [0])
    begin = len(shape) - len(weight)
    if "begin_norm_axis" in node.attrs:  # then the weight is flat
        (begin,) = axes_in(node, len(shape), "begin_norm_axis")
    rows, divisors = letters(begin), {}
    statistics = rows
    if len(shape_of(node, "mean", "invvar")) != begin:  # some flatten them, as Paddle 3.0 does
        rows, statistics = letters(begin, whole=range(1, begin)), ("d0",)
        divisors = {"d0": max(shape[0], 0)}
    x = (*rows, *[None] * (len(shape) - begin))
    dims = {"x": x, "out": x, "y": x, "scale": weight, "bias": weight}
    dims |= dict.fromkeys(("mean", "variance", "invvar"), statistics)
    return named(node, dims, divisors=divisors)


@rule_for("gather index_select")
def _select(node: Node) -> FittedRule:
    ndim = len(shape_of(node, "x"))
    (axis,) = axes_in(node, ndim)
    x = letters(ndim, whole=[axis])
    return named(node, {"x": x, "index": ("n",), "out": (*x[:axis], "n", *x[axis + 1 :])})


@rule_for("gather_nd")
def _gather_nd(node: Node) -> FittedRule:
    *leading, depth = shape_of(node, "index")
    if depth < 0:
        raise UnfitError("its index has an unknown last size")
    x, index = letters(len(shape_of(node, "x")), range(depth)), letters(len(leading), prefix="n")
    return named(node, {"x": x, "index": (*index, None), "out": (*index, *x[depth:])})


@rule_for("transpose")
def _transpose(node: Node) -> FittedRule:
    x = letters(len(shape_of(node, "x")))
    return named(node, {"x": x, "out": tuple(x[dim] for dim in node.attrs["perm"])})


@rule_for("slice strided_slice")
def _slice(node: Node) -> FittedRule:
    ndim = len(shape_of(node, "input", "x"))
    x = letters(ndim, whole=axes_in(node, ndim, "axes"))
    dropped = [axis % ndim for axis in node.attrs.get("decrease_axis", ())]
    return named(node, {"input": x, "x": x, "out": without(x, dropped)})


@rule_for("stack unsqueeze")
def _new_axes(node: Node) -> FittedRule:
    x = letters(len(shape_of(node, "x")))
    out = list(x)
    for axis in constant(node, "axis"):
        out.insert(axis % (len(out) + 1), None)
    return named(node, {"x": x, "out": tuple(out)})


@rule_for("unstack unbind squeeze")
def _fewer_axes(node: Node) -> FittedRule:
    shape = shape_of(node, "x", "input")
    axes = axes_in(node, len(shape))
    # A piece may have size 1 where the tensor has not, and must not be squeezed.
    if node.forward_kind == "squeeze" and not axes:
        raise UnfitError("it names no axis")
    x = letters(len(shape), whole=axes)
    dropped = [a for a in axes if node.forward_kind != "squeeze" or (shape and shape[a] == 1)]
    return named(node, {"x": x, "input": x, "out": without(x, dropped)})


@rule_for("tile")
def _tile(node: Node) -> FittedRule:
    ndim, repeats = len(shape_of(node, "out")), constant(node, "repeat_times")
    repeated = [ndim - back for back, count in enumerate(repeats[::-1], 1) if count != 1]
    return named(node, dict.fromkeys(("x", "out"), letters(ndim, repeated)), broadcast=True)


@rule_for("repeat_interleave")
def _repeat_each(node: Node) -> FittedRule:
    shape = shape_of(node, "x")
    if node.attrs.get("output_size", -1) != -1:
        raise UnfitError("it names the size of its result")
    (axis,), dims = axes_in(node, len(shape)), letters(len(shape))
    return named(node, {"x": dims, "out": dims}, divisors={f"d{axis}": max(shape[axis], 0)})


@rule_for("ext_draw_dropout")
def _draw(node: Node) -> FittedRule:
    """It draws the whole mask, of which `dropout_add` takes a piece."""
    rule = named(node, {"x": letters(len(shape_of(node, "x")))}, unaffected=["bits"])
    return dataclasses.replace(rule, drawn=True)


@rule_for("ext_dropout_add")
def _apply_mask(node: Node) -> FittedRule:
    dims = letters(len(shape_of(node, "out")))
    return named(node, dict.fromkeys(("x", "residual", "out"), dims))


@rule_for("expand")
def _expand(node: Node) -> FittedRule:
    x, out = shape_of(node, "x"), shape_of(node, "out")
    padded = (1,) * (len(out) - len(x)) + x
    if any(size < 0 for size in out) and reshapes.is_constant(node):
        sizes = zip(padded, out, constant(node, "shape"), strict=True)
        if any(size < 0 and (own, asked) != (-1, -1) for own, size, asked in sizes):
            raise UnfitError("it expands to an unknown size")
    return named(node, dict.fromkeys(("x", "out"), letters(len(out))), broadcast=True)


@rule_for("reshape flatten")
def _reshape(node: Node) -> FittedRule:
    shapes = shape_of(node, "x"), reshapes.result_shape(node)
    x, out, divisors = reshapes.match(*shapes, reshapes.copied(node), reshapes.keeps_first(node))
    return named(node, {"x": x, "out": out}, divisors=divisors)


@rule_for("shape shape64")
def _measure(node: Node) -> FittedRule:
    return named(node, {"input": letters(len(shape_of(node, "input")))}, unaffected=["out"])
