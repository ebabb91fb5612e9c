"""Time and memory for each tensor, from 1,000 to 10,000 tensors. Flat rows mean linear growth."""

from __future__ import annotations

import gc
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import paddle
from common import many_small, median_ms, parameters, print_table

import paddle_ext

COUNTS = (1000, 3000, 10000)


def once_ms(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1e3 * (time.perf_counter() - start)


def allocated() -> int:
    gc.collect()
    return int(paddle.base.core.host_memory_stat_current_value("Allocated", 0))


def dygraph(count: int) -> dict[str, float]:
    params = parameters(many_small(count))
    built: list[Any] = []
    build_ms = once_ms(lambda: built.append(paddle_ext.DistributedFusedLamb(parameters=params)))
    built.clear()
    tracemalloc.start()
    before = allocated()
    optimizer = paddle_ext.DistributedFusedLamb(parameters=params)
    optimizer.step()
    optimizer.clear_grad()
    grown = allocated() - before + tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    with tempfile.TemporaryDirectory() as folder:
        times = median_ms(
            {
                "step": optimizer.step,
                "clear_grad": optimizer.clear_grad,
                "save": lambda: optimizer.save(folder),
                "load": lambda: optimizer.load(folder),
            },
            rounds=2,
        )
    return {"build": build_ms, **times, "memory (kB)": grown / 1e6}


def pir(count: int) -> dict[str, float]:
    static = paddle.static
    main, startup = static.Program(), static.Program()
    with paddle.pir_utils.IrGuard():
        # By hand, because create_parameter takes quadratic time.
        with static.program_guard(startup):
            for index, shape in enumerate(many_small(count)):
                value = paddle.ones(shape)
                value.persistable = True
                paddle._pir_ops.set_parameter(value, f"p{index}")
        main.set_parameters_from(startup)
        with static.program_guard(main, startup):
            params = [paddle._pir_ops.parameter(f"p{index}") for index in range(count)]
            for param in params:
                param.persistable, param.stop_gradient = True, False
            params_grads = [(param, paddle.full(param.shape, 1e-3)) for param in params]
            optimizer = paddle_ext.DistributedFusedLamb()
            return {
                "apply_gradients in PIR": once_ms(lambda: optimizer.apply_gradients(params_grads))
            }


if __name__ == "__main__":
    columns = [dygraph(count) for count in COUNTS]
    columns = [{**column, **pir(count)} for column, count in zip(columns, COUNTS, strict=True)]
    rows = (
        [name, *(f"{1e3 * c[name] / n:.1f}" for c, n in zip(columns, COUNTS, strict=True))]
        for name in columns[0]
    )
    print_table("Microseconds for each tensor", ["tensors", *(f"{n:,}" for n in COUNTS)], rows)
