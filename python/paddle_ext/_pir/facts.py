"""What an op does besides computing its results: from its spec, or for Paddle's ops from here."""

from __future__ import annotations

import paddle

from paddle_ext._dispatch import gradients, schemas
from paddle_ext._dispatch.schema import Schema
from paddle_ext_codegen.formula.graph import Formula

from .graph import Operation, Program, holds, kind


def kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


# No state, no randomness, no communication, and no atomic additions in the GPU's kernel.
_PURE = kinds(
    """builtin.split builtin.slice full full_int_array full_like
    full_with_tensor arange eye assign cast shape shape64 numel reshape flatten squeeze unsqueeze
    transpose expand expand_as tile repeat_interleave concat stack split split_with_num unbind
    unstack slice strided_slice roll flip pad pad3d tril triu embedding gather gather_nd
    index_select take_along_axis one_hot where masked_fill add add_n subtract multiply divide
    floor_divide remainder maximum minimum scale clip lerp pow elementwise_pow square sqrt rsqrt
    reciprocal abs sign exp expm1 log log1p sin cos erf floor ceil round equal not_equal less_than
    less_equal greater_than greater_equal logical_and logical_or logical_not bitwise_and
    bitwise_or bitwise_not isnan isinf isfinite as_complex as_real complex real imag relu relu6
    leaky_relu elu selu celu gelu silu swish swiglu mish sigmoid logsigmoid tanh softplus
    hardswish hardsigmoid hardtanh sum mean max min amax amin nansum variance var std p_norm
    logsumexp matmul bmm addmm baddbmm einsum linear_v2 fused_gemm_epilogue softmax log_softmax
    fused_softmax_mask fused_softmax_mask_upper_triangle layer_norm rms_norm fused_rms_norm_ext
    fused_rotary_position_embedding"""
)
_RANDOM = kinds(
    """bernoulli binomial class_center_sample dirichlet exponential fractional_max_pool2d
    fractional_max_pool3d gaussian gaussian_inplace gumbel_softmax multinomial poisson randint
    random randperm rrelu standard_gamma top_p_sampling truncated_gaussian_random uniform
    uniform_inplace"""
)
_RANDOM_IF_SET = ("dropout", "dropout_prob", "dropout_rate", "dropout_p", "attn_dropout_rate")
_OBSERVERS = kinds("print assert py_func py_func_ check_numerics")

# In dygraph their results are views of the first operand, though a graph copies. The first kind
# keeps the order of the elements, the second picks among them, and the third reads them anew.
DETACH = "share_data_"
RESHAPES = kinds("reshape flatten squeeze unsqueeze view_shape share_data")
SELECTIONS = kinds("slice strided_slice transpose diagonal unbind")
REINTERPRETATIONS = kinds("as_complex as_real real imag view_dtype as_strided tensor_unfold")

PARAMETER = "builtin.parameter"
FEEDS = kinds("data feed")
INPUTS = FEEDS | {PARAMETER}  # a run finds their results by name
SOURCES = INPUTS | {"builtin.constant"}  # their results outlive a run
# They put their operand into the scope, under the name in this attribute.
STORES = {"builtin.set_parameter": "parameter_name", "builtin.shadow_output": "output_name"}
EXPORTS = frozenset({"fetch", *STORES})  # their operands outlive a run


def schema(op: Operation) -> Schema | None:
    """None for an op of Paddle's."""
    return schemas.get(op.name())


def formula(op: Operation) -> Formula | None:
    """That of an op with a `compute` key, also for its backward op."""
    name = op.name()
    ours = schemas.get(name.removesuffix("_grad") if name in gradients else name)
    return ours.formula if ours else None


def is_gradient(op: Operation) -> bool:
    name: str = op.name()
    return name in gradients if name in schemas else name.endswith(("_grad", "_grad_"))


def has_backward(program: Program) -> bool:
    return holds(program, is_gradient)


def is_pure(op: Operation) -> bool:
    """Whether running it again gives the same bits, and changes nothing."""
    if ours := schema(op):
        return ours.tag == "pure" and not ours.in_place
    return bool(op.attrs()["is_test"]) if (name := kind(op)) == "dropout" else name in _PURE


def is_random(op: Operation) -> bool:
    if ours := schema(op):
        return ours.tag == "random"
    name = kind(op).rstrip("_")
    if name in _PURE or is_gradient(op) or (op.has_attr("is_test") and op.attrs()["is_test"]):
        return False
    if name in _RANDOM or (op.has_attr("seed") and name != "rnn"):  # whose seed is for dropout
        return True
    return any(op.has_attr(name) and op.attrs()[name] for name in _RANDOM_IF_SET)


def communicates(op: Operation) -> bool:
    ours = schema(op)
    return bool(ours.native.collective if ours else op.has_attr("ring_id"))


def updates_weights(op: Operation) -> bool:
    """Whether it is an optimizer's step."""
    is_in_place = op.name().endswith("_")
    return is_in_place and not {"learning_rate", "LearningRate"}.isdisjoint(op.get_input_names())


def acts_unseen(op: Operation) -> bool:
    """Whether it matters even if nothing reads its results or what it writes."""
    return not op.num_results() or op.num_regions() > 0 or kind(op) in _OBSERVERS


def in_place(op: Operation) -> dict[int, int]:
    """For each result that is an operand's memory in a graph too, the operand's index."""
    name = op.name()
    if not name.endswith("_"):
        return {}
    if ours := schemas.get(name):
        return {i: slot.updates for i, slot in enumerate(ours.outputs) if slot.updates is not None}
    if kind(op) == DETACH:
        return {0: 0}
    is_stock = name.startswith("pd_op.")
    return dict(paddle.base.libpaddle.pir.get_op_inplace_info(op)) if is_stock else {}


def is_view(op: Operation | None) -> bool:
    """Whether its result may be its first operand's memory in dygraph."""
    return op is not None and (kind(op) == DETACH or kind(op) in RESHAPES | SELECTIONS)


def is_our_write(op: Operation) -> bool:
    return (ours := schema(op)) is not None and ours.in_place


def has_lasting_effect(op: Operation) -> bool:
    """Whether it is an op of ours that may matter to an export, though no result of it does."""
    return (ours := schema(op)) is not None and (ours.in_place or not ours.outputs)


def is_sized_by_data(op: Operation) -> bool:
    return (ours := schema(op)) is not None and any(slot.sized_by_data for slot in ours.outputs)


def writes(op: Operation) -> dict[int, int]:
    """Those of `in_place` whose elements it changes."""
    found = in_place(op)
    return {} if found and kind(op).removesuffix("_") in RESHAPES else found
