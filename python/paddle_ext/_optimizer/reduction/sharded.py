"""`shard_gradients=True`: each gradient leaves its parameter for the ranks that update it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from paddle_ext import _arrivals, _host, _native

from ..arguments.groups import has_main_grad
from ..buffers.config import StateConfig
from .memory import Memory, Place, places_of
from .stream import Leg, Stream

_GROUPS = ("fp32", "fp16")
ACCUMULATORS = ("fp32_acc_fused_grad", "fp16_acc_fused_grad", "acc_step", "acc_has_grad")


class ShardedGradients:
    takes_gradients = True

    def __init__(
        self, config: StateConfig, handles: Mapping[str, Any], kept: Container[int]
    ) -> None:
        """Collective over the replicas. Parameters with an id in `kept` send only at the step."""
        self._params = [param.handle for param in config.trained]
        self._indices = {id(param): index for index, param in enumerate(self._params)}
        self._dtypes = [param.dtype for param in self._params]
        self._handles = handles
        self._steps = config.settings.gradient_accumulation_steps
        self.shards = {
            g: handles[f"{g}_fused_grad"] for g in _GROUPS if f"{g}_fused_grad" in handles
        }
        self._sums = {group: Memory.of(shard) for group, shard in self.shards.items()}
        self._legs = [list(self._legs_of(p, config.ranks.rank)) for p in places_of(config, handles)]
        on_host = all(sums.gpu is None for sums in self._sums.values())
        self._stream = Stream(config.ranks, self._legs, is_threaded=on_host)
        weakref.finalize(self, self._stream.cancel)

        self._has_grad = np.zeros(len(self._params), bool)  # on any rank
        self._sent: set[int] = set()  # by id, whose gradients have left since the last step
        for index, param in enumerate(self._params):
            _arrivals.listen(param, None if id(param) in kept else self, index)

    def notice(self, index: int) -> None:
        param = self._params[index]
        # A half shard would round it. The step makes a float32 one first.
        if not has_main_grad(param) or self._legs[index][0].dtype == "float32":
            self._send(index, _take(param))

    def notice_from_trace(self, index: int, gradient: Any) -> None:
        self._send(index, gradient if gradient.is_contiguous() else gradient.contiguous())

    def holds(self, param: Any) -> bool:
        return id(param) in self._sent

    def forget(self, param: Any) -> None:
        """Until it has a gradient again, steps leave it alone."""
        self._has_grad[self._indices[id(param)]] = False

    def settle(self, *, discards: bool = False) -> None:
        """Collective. Afterwards the shards hold the mean of all that has been sent."""
        self._stream.close()
        verdict = self._stream.largest([discards, not discards])
        self._has_grad[list(self._stream.finish())] = True
        if all(verdict):
            self.zero()
            raise RuntimeError(
                "some ranks called clear_grad to drop the gradients of a backward pass, and the "
                "others went on to the step. With shard_gradients=True they are mixed by then, so "
                "all ranks must drop them together"
            )

    def collect(self) -> None:
        """Collective. Like `settle`, and with the gradients that are still on their parameters."""
        for index, param in enumerate(self._params):
            if param.dtype != self._dtypes[index]:
                raise TypeError(f"'{param.name}' has become {_host.dtype_name(param.dtype)}")
            if _arrivals.is_taken(param) and _arrivals.listener_of(param) is not self:
                raise RuntimeError(
                    f"a newer optimizer with shard_gradients=True takes the gradients of "
                    f"'{param.name}'"
                )
        for index, param in enumerate(self._params):
            self._send(index, _take(param))
            if (grad := param._grad_ivar()) is not None and not grad.is_dense():
                raise ValueError(f"'{param.name}' has a sparse gradient, which is not supported")
        self.settle()

    def ends_cycle(self) -> bool:
        """Counts a call of the step, after `collect`, and says whether it updates."""
        if self._steps == 1:
            return True
        with _host.editing():
            calls, has_grad = (_host.view(self._handles[name]) for name in ACCUMULATORS[2:])
            is_first = calls.item() % self._steps == 0
            has_grad[:] = self._live() if is_first else has_grad | self._live()
            calls += 1
            is_last = calls.item() % self._steps == 0
        for group, sums in self._sums.items():
            total = Memory.of(self._handles[f"{group}_acc_fused_grad"])
            total.assign(sums) if is_first else total.add(sums)
        return bool(is_last)

    def operands(self) -> tuple[list[Any], dict[str, Any]]:
        """The update op's `grad`, which only says who has one, and its gradient buffers."""
        if self._steps == 1:
            has_grad, buffers = self._live(), {}
        else:
            has_grad = _host.view(self._handles["acc_has_grad"])
            buffers = {f"{g}_fused_grad": self._handles[f"{g}_acc_fused_grad"] for g in self._sums}
        grads = [param if has else None for param, has in zip(self._params, has_grad, strict=True)]
        return grads, buffers | dict.fromkeys(ACCUMULATORS)

    def zero(self) -> None:
        """Each step ends so, because `Layer.clear_gradients` cannot reach the shards."""
        for sums in self._sums.values():
            sums.zero()
        self._sent = set()

    def clear(self, set_to_zero: bool, empty_params: Callable[[], None]) -> None:
        """Collective if it drops the gradients of a backward pass."""
        if self._sent:
            self.settle(discards=True)
            self.zero()
        has_grad = self._has_grad & bool(set_to_zero)
        empty_params()  # which calls `forget`
        self._has_grad = has_grad

    def take_over(self, old: ShardedGradients, sum_over_shards: Any) -> None:
        """Collective. `old` has settled, and has other shards of some of the same parameters."""
        for before in np.flatnonzero(old._has_grad).tolist():
            index = self._indices[id(old._params[before])]
            whole = np.zeros(old._params[before].size, np.float32)
            for leg in old._legs[before]:
                if leg.total:
                    whole[leg.begin :][: leg.size] = _host.widen(_view(leg.total))
            whole = sum_over_shards(whole)
            for leg in self._legs[index]:
                if leg.total:
                    with _host.editing():
                        total = _view(leg.total)
                        total[:] = _host.narrow(whole[leg.begin :][: leg.size], total.dtype)
            self._has_grad[index] = True
        self._sent = old._sent

    def _live(self) -> _host.Array:
        return self._has_grad & [not param.stop_gradient for param in self._params]

    def _send(self, index: int, gradient: Any) -> None:
        if gradient is None:
            return
        values, param = Memory.of(gradient), self._params[index]
        if values.size != param.size or values.dtype not in ("float32", "float16", "bfloat16"):
            raise ValueError(
                f"'{param.name}' has shape {param.shape}, but a {values.dtype} gradient of shape "
                f"{gradient.shape}"
            )
        self._sent.add(id(param))
        self._stream.make_room()
        self._stream.offer(index, values)

    def _legs_of(self, place: Place, rank: int) -> Iterator[Leg]:
        sums, end = self._sums[place.group], place.begin + place.size
        for owner in range(place.begin // sums.size, (end - 1) // sums.size + 1):
            first = owner * sums.size
            begin = max(place.begin, first)
            size = min(end, first + sums.size) - begin
            total = sums.part(begin - first, size) if owner == rank else None
            yield Leg(begin - place.begin, size, sums.dtype, owner, total)


def _take(param: Any) -> Any:
    original = param._grad_ivar()
    is_copied = original is None or not original.is_contiguous()
    gradient = _native.take_gradient(param)
    if gradient is not None and not is_copied:
        # Autograd may pass the same tensor on, and overwrites one that nobody else holds.
        gradient.paddle_ext_original = original
    if has_main_grad(param):
        gradient, param.main_grad = param.main_grad, None
    return gradient if gradient is None or gradient.is_contiguous() else gradient.contiguous()


def _view(part: Memory) -> _host.Array:
    """Of the tensor that holds it."""
    begin = (part.address - part.holder.data_ptr()) // part.holder.element_size()
    return _host.view(part.holder, slice(begin, begin + part.size))
