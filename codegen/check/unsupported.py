"""Names each key of Paddle's that we do not honour: a warning unless results would differ."""

from __future__ import annotations

from ..spec.errors import Problems
from ..spec.model import Op, has
from . import kernel_choice
from .traits import HINT_TRAITS

_NO_AUTO_PARALLEL = "Paddle's auto-parallel gets no rule for this op, and ours reads `sharding`"
_INSTEAD = {
    "composite": "the op is never decomposed",
    "interfaces": "the op has InferMeta and a gradient, and no other interface",
    "python_api": "`python` names the function",
    "support_dygraph_mode": "the op works in dygraph too",
    "support_tensor": "in a graph, a Tensor for an attribute raises a TypeError",
    "infer_meta.spmd_rule": _NO_AUTO_PARALLEL,
    "infer_meta.local_shape": _NO_AUTO_PARALLEL,
    "infer_meta.global_shape": _NO_AUTO_PARALLEL,
    "kernel.layout": "one kernel serves every layout",
}


def unsupported(what: str, fix: str) -> str:
    return f"{what} is valid in Paddle's specs, but not supported here; {fix}"


def report_unsupported(spec: Op, problems: Problems) -> None:
    for key in spec.unsupported:
        if instead := _INSTEAD.get(key.value):
            problems.warn(key.where, f"'{key.value}' is ignored; {instead}")
        else:
            problems.add(key.where, unsupported(f"'{key.value}'", "remove it"))
    for trait in spec.traits:
        if trait.value in HINT_TRAITS:
            problems.warn(trait.where, f"'{trait.value}' in 'traits' is ignored; it is only a hint")
    if spec.forward and spec.inplace:
        message = "'inplace' is ignored in a backward op; each gradient gets memory of its own"
        problems.warn(spec.inplace[0].where, message)
    if spec.kernel:
        if function := kernel_choice.key_function(spec, spec.kernel):
            message = f"'{function.value}' is ignored; the first required input picks the dtype"
            problems.warn(function.where, message)
        for name, is_dense in kernel_choice.candidates(spec.kernel):
            if not is_dense:
                message = f"'{name}' in 'kernel.func' is ignored; a sparse input raises a TypeError"
                problems.warn(spec.kernel.func.where, message)


def is_only_composite(spec: Op) -> bool:
    return has(spec.unsupported, "composite") and not (spec.kernel or spec.no_kernel or spec.invoke)
