"""The rules of Paddle's own ops.

Each names the factors of the forward op's tensors, and serves its gradient op too: `x_grad` has
the factors of `x`, and is summed over those that it lacks. An operand left out is replicated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

from paddle_ext import _pir
from paddle_ext._pir.dataflow import Node
from paddle_ext._pir.facts import kinds

from ..mesh import Shape
from . import reshapes
from .factors import Dims, FittedRule, UnfitError, checked

_Rule = Callable[[Node], FittedRule]
RULES: dict[str, _Rule] = {}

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


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _named(
    node: Node,
    dims: Mapping[str, Dims],
    reduced: Collection[str | None] = (),
    reduction: str = "sum",
    *,
    divisors: Mapping[str, int] | None = None,
    unaffected: Collection[str] = (),
    broadcast: bool = False,
) -> FittedRule:
    listed = []
    for name, slot in node.slots.items():
        factors = dims.get(name, dims.get(name.removesuffix("_grad").removesuffix("_out")))
        for tensor in slot.tensors:
            if factors is None and node.is_gradient and tensor in node.results:
                raise UnfitError(f"its rule does not cover {name}")
            skipped = len(factors) - len(tensor.shape) if broadcast and factors else 0
            listed.append(factors and factors[skipped:])
    if node.is_gradient:
        reduced, reduction = [factor for factors in dims.values() for factor in factors], "sum"
    free = [t for name in unaffected if name in node.slots for t in node.slots[name].tensors]
    summed = set(filter(None, reduced))
    return checked(node, listed, summed, reduction, divisors=divisors, unaffected=free)


def _shape(node: Node, *names: str) -> Shape:
    """Of the first of these tensors that the op has, itself or as a gradient."""
    for name in (name + suffix for name in names for suffix in ("", "_grad")):
        if name in node.slots and node.slots[name].tensors:
            return node.slots[name].tensors[0].shape
    raise UnfitError(f"it has no {names[0]}")


def _constant(node: Node, name: str) -> list[int]:
    """An attribute, or an operand that stands for one."""
    if name not in node.slots:
        if (value := node.attrs.get(name)) is None:  # another Paddle may have another name
            raise UnfitError(f"it has no {name}")
        return list(value) if isinstance(value, list) else [value]
    values = _pir.integers(node.op.operand_source(list(node.slots).index(name)))
    if values is None:
        raise UnfitError(f"its {name} is not a constant")
    return values


def _axes(node: Node, ndim: int, name: str = "axis") -> list[int]:
    return [axis % max(ndim, 1) for axis in _constant(node, name)]


def _letters(ndim: int, whole: Collection[int] = (), prefix: str = "d") -> Dims:
    return tuple(None if dim in whole else f"{prefix}{dim}" for dim in range(ndim))


def _without(dims: Dims, dropped: Collection[int]) -> Dims:
    return tuple(factor for dim, factor in enumerate(dims) if dim not in dropped)


def _alike(node: Node, dims: Dims) -> FittedRule:
    names = kinds("x y out X Out mask arr indices input label softmax loss")
    return _named(node, dict.fromkeys(names, dims))


@_rule(_ELEMENTWISE)
def _elementwise(node: Node) -> FittedRule:
    if node.op.has_attr("axis") and node.attrs["axis"] != -1:
        raise UnfitError("it broadcasts from an axis")
    dims = _letters(len(_shape(node, "out", "x")))
    names: tuple[str, ...] = ("x", "y", "out", "inputs", "condition", "mask")
    names += ("value",) * (node.forward_kind == "masked_fill")
    return _named(node, dict.fromkeys(names, dims), broadcast=True)


@_rule("sgd momentum adam adamw")
def _update(node: Node) -> FittedRule:
    dims = dict.fromkeys(_UPDATED, _letters(len(_shape(node, "param"))))
    return _named(node, dims, unaffected=("beta1_pow_out", "beta2_pow_out"))


@_rule("matmul bmm")
def _matmul(node: Node) -> FittedRule:
    x, y = len(_shape(node, "x")), len(_shape(node, "y"))
    batch = _letters(max(x, y, 2) - 2, prefix="b")

    def operand(ndim: int, matrix: Dims, transposed: str) -> Dims:
        matrix = matrix[::-1] if node.attrs.get(transposed) else matrix
        return ("k",) if ndim == 1 else (*batch, *matrix)[-ndim:]

    dims = {
        "x": operand(x, ("i", "k"), "transpose_x"),
        "y": operand(y, ("k", "j"), "transpose_y"),
        "out": (*batch, *["i"] * (x > 1), *["j"] * (y > 1)),
    }
    return _named(node, dims, ["k"])


@_rule("linear_v2 fused_gemm_epilogue")
def _linear(node: Node) -> FittedRule:
    attrs = node.attrs
    activation = attrs.get("activation", attrs.get("activation_grad", "none"))
    if attrs.get("trans_x") or activation != "none":
        raise UnfitError("it transposes its input, or has an activation")
    rows = _letters(len(_shape(node, "out")) - 1)
    weight = ("j", "k") if attrs.get("transpose_weight") or attrs.get("trans_y") else ("k", "j")
    x, out = (*rows, "k"), (*rows, "j")
    dims = {"input": x, "x": x, "weight": weight, "y": weight, "bias": ("j",), "out": out}
    bias_grad = node.slots["bias_grad"].tensors if node.is_gradient else ()
    rule = _named(node, dims, ["k"], broadcast=True)
    return dataclasses.replace(rule, unsummed=[(tensor, "k") for tensor in bias_grad])


@_rule("flash_attn flash_attn_v3 flashmask_attention memory_efficient_attention")
def _attention(node: Node) -> FittedRule:
    for name in node.slots:
        if name in _ATTENTION_EXTRAS and node.slots[name].tensors:
            raise UnfitError(f"its rule does not cover {name}")
    heads, divisors = _heads(_shape(node, "q", "query"), _shape(node, "k", "key"))
    tokens, scores = ("b", None, heads, None), ("b", heads, None, None)
    dims: dict[str, Dims] = {
        **dict.fromkeys(("q", "k", "v", "out", "query", "key", "value", "output"), tokens),
        **dict.fromkeys(("attn_mask", "bias", "startend_row_indices", "softmax"), scores),
        "softmax_lse": scores[:3],
    }
    # Each rank keeps its own of these for the gradient, which must so work on the same pieces.
    saved = ("seed_offset", "seed_and_offset", "logsumexp")
    rule = _named(node, dims, divisors=divisors, unaffected=saved)
    if not node.is_gradient:
        return rule
    (sums,) = (node.slots.get("softmax_lse") or node.slots["logsumexp"]).tensors
    if sums.producer is None or sums.producer.kind != node.forward_kind:
        raise UnfitError("its forward op is not in the program")
    return dataclasses.replace(rule, cut_like=sums.producer)


@_rule("ext_attention ext_attention_dropout")
def _tiled_attention(node: Node) -> FittedRule:
    """Ours, but a spec's rule cannot say how grouped heads divide."""
    axes = dict(zip(("q", "k", "v", "out"), node.attrs["head_axes"], strict=True))
    queries, keys = ((0, 0, _shape(node, name)[axes[name]], 0) for name in "qk")
    heads, divisors = _heads(queries, keys) if keys[2] > 0 else (None, {})
    scores, tokens = ("b", heads, None, None), ("b", None, heads, None)
    dims: dict[str, Dims] = {name: scores if axis == 1 else tokens for name, axis in axes.items()}
    dims |= {f"{name}@GRAD": dims[name] for name in axes} | {"mask": scores, "kept": scores}
    return _named(node, dims, divisors=divisors, broadcast=True)


def _heads(queries: Shape, keys: Shape) -> tuple[str | None, dict[str, int]]:
    """Their factor and its divisor: queries that share a head of keys must stay on its rank."""
    if queries[2] == keys[2] or keys[2] == 1:
        return "h", {}
    return ("h", {"h": keys[2]}) if min(queries[2], keys[2]) > 0 else (None, {})


@_rule("fused_rotary_position_embedding")
def _rotary(node: Node) -> FittedRule:
    if node.attrs["time_major"]:
        raise UnfitError("its first dimension is not the batch")
    queries = _shape(node, "out_q")
    keys = next((t.shape for t in node.results if t.shape != queries), queries)
    heads, divisors = _heads(queries, keys) if keys[2] != 1 else (None, {})
    dims: dict[str, Dims] = {"position_ids": ("b", None)}
    dims |= {side + name: ("b", None, heads, None) for name in "qkv" for side in ("", "out_")}
    if any(len(table.shape) == 4 for table in node.slots["sin"].tensors):
        dims |= dict.fromkeys(("sin", "cos"), ("b", None, None, None))
    return _named(node, dims, divisors=divisors)


@_rule("sum nansum mean max min any all amax amin prod logsumexp var std argmax argmin")
def _reduction(node: Node) -> FittedRule:
    kind, ndim = node.forward_kind, len(_shape(node, "x"))
    everything = node.attrs.get("reduce_all") or node.attrs.get("flatten")
    axes = (not everything and _axes(node, ndim)) or list(range(ndim))
    combiner = _COMBINERS.get(kind)
    if combiner != "sum" and node.is_gradient:
        combiner = None  # the gradient is shared out among ties, which no rank can count alone
    if kind == "mean" and not node.results[0].floating:
        combiner = None
    x = _letters(ndim, whole=() if combiner else axes)
    out = _letters(ndim, whole=axes) if len(_shape(node, "out")) == ndim else _without(x, axes)
    reduced = [x[axis] for axis in axes if ndim]
    return _named(node, {"x": x, "out": out}, reduced, combiner or "sum")


@_rule("squared_l2_norm")
def _sum_of_squares(node: Node) -> FittedRule:
    x = _letters(len(_shape(node, "x")))
    return _named(node, {"x": x}, x)


@_rule("softmax log_softmax cumsum concat split split_with_num flip cross_entropy_with_softmax")
def _along_an_axis(node: Node) -> FittedRule:
    if node.attrs.get("flatten"):
        raise UnfitError("it flattens its input")
    ndim = len(_shape(node, "x", "out", "softmax"))
    return _alike(node, _letters(ndim, whole=_axes(node, ndim)))


@_rule("tril triu fused_softmax_mask fused_softmax_mask_upper_triangle")
def _on_matrices(node: Node) -> FittedRule:
    return _alike(node, (*_letters(len(_shape(node, "x", "X")) - 2), None, None))


@_rule("swiglu")
def _swiglu(node: Node) -> FittedRule:
    ndim = len(_shape(node, "x"))
    halved = [] if node.slots["y"].tensors else [ndim - 1]
    return _alike(node, _letters(ndim, whole=halved))


@_rule("layer_norm rms_norm fused_rms_norm_ext")
def _norm(node: Node) -> FittedRule:
    shape = _shape(node, "x")
    weight: Dims = (None,) * len(node.attrs.get("normalized_shape") or [0])
    begin = len(shape) - len(weight)
    if "begin_norm_axis" in node.attrs:  # then the weight is flat
        (begin,) = _axes(node, len(shape), "begin_norm_axis")
    rows, divisors = _letters(begin), {}
    statistics = rows
    if len(_shape(node, "mean", "invvar")) != begin:  # some flatten them, as Paddle 3.0 does
        rows, statistics = _letters(begin, whole=range(1, begin)), ("d0",)
        divisors = {"d0": max(shape[0], 0)}
    x = (*rows, *[None] * (len(shape) - begin))
    dims = {"x": x, "out": x, "y": x, "scale": weight, "bias": weight}
    dims |= dict.fromkeys(("mean", "variance", "invvar"), statistics)
    return _named(node, dims, divisors=divisors)


@_rule("embedding")
def _embedding(node: Node) -> FittedRule:
    if node.attrs.get("sparse"):
        raise UnfitError("its gradient is sparse")
    ids = _letters(len(_shape(node, "x")))
    rows = "v" if _shape(node, "weight")[0] > 0 else None
    return _named(node, {"x": ids, "weight": (rows, "h"), "out": (*ids, "h")}, [rows])


@_rule("one_hot")
def _one_hot(node: Node) -> FittedRule:
    x = _letters(len(_shape(node, "x")))
    return _named(node, {"x": x, "out": (*x, None)})


@_rule("gather index_select")
def _select(node: Node) -> FittedRule:
    ndim = len(_shape(node, "x"))
    (axis,) = _axes(node, ndim)
    x = _letters(ndim, whole=[axis])
    return _named(node, {"x": x, "index": ("n",), "out": (*x[:axis], "n", *x[axis + 1 :])})


@_rule("gather_nd")
def _gather_nd(node: Node) -> FittedRule:
    *leading, depth = _shape(node, "index")
    if depth < 0:
        raise UnfitError("its index has an unknown last size")
    x, index = _letters(len(_shape(node, "x")), range(depth)), _letters(len(leading), prefix="n")
    return _named(node, {"x": x, "index": (*index, None), "out": (*index, *x[depth:])})


@_rule("take_along_axis")
def _take(node: Node) -> FittedRule:
    sizes = list(zip(_shape(node, "arr"), _shape(node, "indices"), strict=False))
    whole = [dim for dim, (own, taken) in enumerate(sizes) if own != taken or own < 0]
    return _alike(node, _letters(len(sizes), whole=whole + _axes(node, len(sizes))))


@_rule("transpose")
def _transpose(node: Node) -> FittedRule:
    x = _letters(len(_shape(node, "x")))
    return _named(node, {"x": x, "out": tuple(x[dim] for dim in node.attrs["perm"])})


@_rule("slice strided_slice")
def _slice(node: Node) -> FittedRule:
    ndim = len(_shape(node, "input", "x"))
    x = _letters(ndim, whole=_axes(node, ndim, "axes"))
    dropped = [axis % ndim for axis in node.attrs.get("decrease_axis", ())]
    return _named(node, {"input": x, "x": x, "out": _without(x, dropped)})


@_rule("stack unsqueeze")
def _new_axes(node: Node) -> FittedRule:
    x = _letters(len(_shape(node, "x")))
    out = list(x)
    for axis in _constant(node, "axis"):
        out.insert(axis % (len(out) + 1), None)
    return _named(node, {"x": x, "out": tuple(out)})


@_rule("unstack unbind squeeze")
def _fewer_axes(node: Node) -> FittedRule:
    shape = _shape(node, "x", "input")
    axes = _axes(node, len(shape))
    # A piece may have size 1 where the tensor has not, and must not be squeezed.
    if node.forward_kind == "squeeze" and not axes:
        raise UnfitError("it names no axis")
    x = _letters(len(shape), whole=axes)
    dropped = [a for a in axes if node.forward_kind != "squeeze" or (shape and shape[a] == 1)]
    return _named(node, {"x": x, "input": x, "out": _without(x, dropped)})


@_rule("tile")
def _tile(node: Node) -> FittedRule:
    ndim, repeats = len(_shape(node, "out")), _constant(node, "repeat_times")
    repeated = [ndim - back for back, count in enumerate(repeats[::-1], 1) if count != 1]
    return _named(node, dict.fromkeys(("x", "out"), _letters(ndim, repeated)), broadcast=True)


@_rule("expand")
def _expand(node: Node) -> FittedRule:
    x, out = _shape(node, "x"), _shape(node, "out")
    padded = (1,) * (len(out) - len(x)) + x
    if any(size < 0 for size in out):
        sizes = zip(padded, out, _constant(node, "shape"), strict=True)
        if any(size < 0 and (own, asked) != (-1, -1) for own, size, asked in sizes):
            raise UnfitError("it expands to an unknown size")
    return _named(node, dict.fromkeys(("x", "out"), _letters(len(out))), broadcast=True)


@_rule("reshape flatten")
def _reshape(node: Node) -> FittedRule:
    x, out, divisors = reshapes.match(_shape(node, "x"), _shape(node, "out"), reshapes.copied(node))
    return _named(node, {"x": x, "out": out}, divisors=divisors)


@_rule("shape shape64")
def _measure(node: Node) -> FittedRule:
    return _named(node, {"input": _letters(len(_shape(node, "input")))}, unaffected=["out"])
