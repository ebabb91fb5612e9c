"""The pass as `paddle_ext.to_static` runs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from paddle_ext import _pir
from paddle_ext._paddle import patches
from paddle_ext._pir.dataflow import Node, Tensor

from .boundaries import take_marked, watching
from .report import RecomputeReport
from .run import Settings, run
from .training_graph import TrainingGraph

__all__ = ["RecomputeReport", "Settings", "recompute_traced", "settings_of", "watching"]


def settings_of(recompute: bool | str | Mapping[str, Any] | None) -> Settings | None:
    if recompute is None or isinstance(recompute, bool):
        return Settings() if recompute else None
    if isinstance(recompute, str):
        return Settings(recompute)
    if not isinstance(recompute, Mapping):
        raise TypeError(
            "recompute must be a bool, a policy, or a dict of recompute_layers's arguments such as "
            f"{{'budget': 2**30}}, got {recompute!r}"
        )
    names = [each.name for each in dataclasses.fields(Settings)]
    if unknown := [name for name in recompute if name not in names]:
        raise TypeError(f"recompute has no setting {unknown[0]!r}; it has {', '.join(names)}")
    if (sublayers := recompute.get("boundaries")) is None:
        return Settings(**recompute)
    sublayers = list(sublayers) if hasattr(sublayers, "__getitem__") else [sublayers]
    if not sublayers or not all(isinstance(each, paddle.nn.Layer) for each in sublayers):
        raise TypeError("under to_static, boundaries lists the sublayers to recompute")
    return Settings(**{**recompute, "boundaries": sublayers})


def recompute_traced(
    program: _pir.Program, settings: Settings, forward_end: int, seeds: Sequence[_pir.Value]
) -> tuple[RecomputeReport, int, set[str]]:
    """Also returns where the forward pass ends afterwards, and what must not change after it.

    Those are the names of the inputs and weights that the recomputation reads without a copy.
    """
    graph = TrainingGraph(program, forward_end, seeds)
    spans = None if settings.boundaries is None else take_marked(graph)
    advice = "to_static(model, recompute={'boundaries': model.layers}), or pass recompute=False"
    report = run(graph, spans, settings, advice)
    if not any(layer.recomputed for layer in report.layers):
        return report, forward_end, set()
    naming = paddle.jit.dy2static.pir_partial_program.ValuePreservePass
    patches.replace(naming, "attach_preserved_name", staticmethod(_name))
    last = graph.forward[-1].op.id()
    ops = program.global_block().ops
    forward_end = 1 + [op.id() for op in ops].index(last)
    copies, shared = _keep_copies(graph, ops[forward_end:])
    return report, forward_end + copies, shared


def _keep_copies(graph: TrainingGraph, backward: Sequence[_pir.Operation]) -> tuple[int, set[str]]:
    """Ends the forward pass with copies of what may change before the backward one.

    The caller may refill a mask, set a bias or overwrite a result. That is harmless in eager mode,
    as long as no gradient op reads them. Returns the number of copies, and the names of the given
    tensors that gradient ops read too: those are mostly weights, and too large to copy.
    """
    reachable = {
        _pir.key(tensor.value): tensor
        for node in graph.forward
        for tensor in node.results
        if (tensor.given or tensor.exported) and tensor.itemsize and tensor.value is not None
    }
    old = {node.op.id() for node in graph.backward}
    copies: dict[int, _pir.Value] = {}
    shared = set()
    with _pir.inserting_before(backward[0]):
        for operand in (each for op in backward if op.id() not in old for each in op.operands()):
            if (tensor := reachable.get(key := _pir.key(value := operand.source()))) is None:
                continue
            late = (each for each in tensor.readers if each.position >= len(graph.forward))
            if tensor.given and not all(_is_bias_of(each, tensor) for each in late):
                shared.add(value.name)
                continue
            if key not in copies:
                copies[key] = paddle._C_ops.assign(value)
            operand.set_source(copies[key])
    return len(copies), shared


def _is_bias_of(node: Node, tensor: Tensor) -> bool:
    """This op takes the bias for its shape alone, though Paddle does not declare that."""
    return node.kind == "linear_v2_grad" and tensor in node.slots["bias"].tensors


def _name(
    value: _pir.Value, program: _pir.Program, names: Any, new_name: Callable[[], str]
) -> str | None:
    """Paddle's own lists all ops again for each parameter: three seconds for 48 layers."""
    if paddle.pir.is_fake_value(value):
        return None
    if value not in names:
        names[value], end = new_name(), len(program.global_block())
        paddle.base.libpaddle.pir.append_shadow_output(program, value, names[value], end)
    name: str = names[value]
    return name
