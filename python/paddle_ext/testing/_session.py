"""Runs the same code in dygraph, PIR, the old IR, and the old IR translated to PIR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle import static

from paddle_ext import _paddle
from paddle_ext.testing._arrays import Array, dtype_of

NEED_PADDLE3 = ("pir", "translated")


class Session:
    """Programs and a scope of their own. In dygraph, `build` and `running` change nothing."""

    def __init__(self, mode: str) -> None:
        self.mode, self.eager = mode, mode == "dygraph"
        self.scope = static.Scope()
        self._started = False
        place = _paddle.default_place()
        with self._ir(mode == "pir"):
            self.main, self.startup = static.Program(), static.Program()
            self.executor = static.Executor(place)

    @contextmanager
    def _ir(self, pir: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.eager:
                paddle.enable_static()
                stack.callback(paddle.disable_static)
                if not pir and not _paddle.PADDLE2:
                    stack.enter_context(paddle.pir_utils.OldIrGuard())
            yield

    @contextmanager
    def build(self) -> Iterator[None]:
        with self._ir(self.mode == "pir"), ExitStack() as stack:
            stack.enter_context(paddle.utils.unique_name.guard())
            if not self.eager:
                stack.enter_context(static.program_guard(self.main, self.startup))
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._ir(self.mode != "old_ir"), static.scope_guard(self.scope):
            yield

    def input(
        self,
        name: str,
        value: Array,
        shape: Sequence[int] | None = None,
        stop_gradient: bool = True,
    ) -> Any:
        if self.eager:
            return paddle.to_tensor(value, stop_gradient=stop_gradient)
        tensor = static.data(name, shape or value.shape, dtype_of(value))
        tensor.stop_gradient = stop_gradient
        return tensor

    def start(self, fetches: Sequence[Any] = ()) -> None:
        """Runs the startup program. A translated program can only fetch what is named here."""
        if self.eager or self._started:
            return
        self._started = True
        if self.mode == "translated":
            self._translate(fetches)
        with self.running():
            self.executor.run(self.startup)

    def _translate(self, fetches: Sequence[Any]) -> None:
        # Translation drops names, so each wanted variable is copied by one of the last ops.
        with self._ir(pir=False):
            block = self.main.global_block()
            for tensor in fetches:
                block.append_op(
                    type="assign", inputs={"X": tensor}, outputs={"Out": block.create_var()}
                )
        self.old_main = self.main
        self.startup = paddle.pir.translate_to_pir(self.startup.desc)
        self.main = paddle.pir.translate_to_pir(self.main.desc)
        copies = [
            op.result(0) for op in self.main.global_block().ops if op.name() == "pd_op.assign"
        ]
        self._values = {t.name: v for t, v in zip(fetches[::-1], copies[::-1], strict=False)}

    def fetch(self, tensors: Sequence[Any], feed: Mapping[str, Array] | None = None) -> list[Array]:
        """Runs the main program once. In dygraph, reads the tensors."""
        if self.eager:
            return [tensor.numpy() for tensor in tensors]
        self.start(tensors)
        if self.mode == "translated":
            tensors = [self._values[tensor.name] for tensor in tensors]
        with self.running():
            results: list[Array] = self.executor.run(self.main, feed, list(tensors))
        return results
