"""Hands a trace's gradients to its leaves as eager mode does.

A trace is one node of the autograd graph, which returns a gradient for every leaf at its end. That
would hold a second copy of all gradients, and give zeros to the weights behind an unused result, so
that they decay. Here a large gradient is added to its `grad` at once, and an unused one is dropped.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle

from paddle_ext import _arrivals, _ext_ops, _native, _paddle, _paddle_grad, _pir
from paddle_ext._pir.lists import PACK, items

from . import reserved
from .gradient_parts import add_parts
from .report import UntraceableError

_LARGE = 1 << 18  # elements. A gate costs about as much time as adding this many.
_LARGE_PIECE = 1 << 12  # of a sharded parameter, where memory matters more
_slots = itertools.count()
_FromAll = Callable[[int], list[int]]


class LeafGradients:
    def __init__(self, reached: Sequence[int] = (), from_all: _FromAll | None = None) -> None:
        """`reached` has the results behind each input and capture, as `unused` gives them.

        If the gradients are pieces of means over ranks, `from_all` gathers a number from those.
        """
        self._reached, self._from_all = reached, from_all
        everything = functools.reduce(int.__or__, reached, 0)
        self._partly = {i for i, behind in enumerate(reached) if behind not in (0, everything)}
        self._slots: dict[int, int] = {}  # by position in `reached`
        self._part_slots: dict[int, list[int]] = {}  # likewise

    def insert(self, gradients: list[Any], backward: Sequence[_pir.Operation]) -> None:
        """Replaces the large ones among the gradients, which are in the order of `reached`."""
        ops, replaced = {op.id(): op for op in backward}, []
        large = _LARGE_PIECE if self._from_all else _LARGE
        positions = {identity: position for position, identity in enumerate(ops)}
        for index, gradient in enumerate(gradients):
            if gradient is None or not _pir.holds_floats(gradient):
                continue
            if min(gradient.shape, default=0) > 0 and math.prod(gradient.shape) >= large:
                self._slots[index] = slot = next(_slots)
                if parts := add_parts(gradient, positions, _slots):
                    gradient, self._part_slots[index] = parts
                last = gradient.get_defining_op()
                with _pir.inserting_after(
                    last if parts or last.id() in ops else gradient.block.back()
                ):
                    gradients[index] = _ext_ops.accumulate_gradient(
                        _summed_in_place(gradient), slot
                    )
                replaced.append(gradient)
        _pir.erase_unused(replaced, lambda op: _pir.kind(op) in ("add_n", PACK))

    def unshare(self, backward: _pir.Program) -> None:
        """After Paddle has merged equal ops. It may overwrite a gradient that was passed on."""
        for op in backward.global_block().ops if self._slots else ():
            is_ours = _pir.kind(op) == "ext_accumulate_gradient"
            if is_ours and not (gradient := op.operand_source(0)).has_one_use():
                with _pir.inserting_before(op):
                    op.operand(0).set_source(paddle._C_ops.assign(gradient))

    @_paddle.without_casts()
    def admit(self, given: list[Any], owned: int = 0) -> Pass:
        """Before a run, which must take `given` as this leaves it.

        The last `owned` of those may be reserved for this trace.
        """
        for index, behind in enumerate(self._reached):
            if not behind and not given[index].stop_gradient:
                given[index] = given[index].detach()
        summed = {index: given[index] for index in self._slots if _can_take_sums(given[index])}
        homeless = {i for i in self._slots.keys() - self._partly if _can_move_in(given[i])}
        summed |= {index: given[index] for index in homeless}
        kept = {index for index, leaf in enumerate(given) if reserved.is_reserved(leaf)}
        own = {index for index in kept if index >= len(given) - owned}
        for index in kept - own:  # its hook must see this gradient
            summed.pop(index, None)
        partly = self._droppable(given)
        from_all = self._from_all if self._partly else None
        backward = Pass(self._slots, self._part_slots, summed, homeless, from_all)
        backward.terms = {index: reserved.new_term(given[index]) for index in own}
        for index in partly.union(summed, own):
            needs = self._reached[index] if index in partly else -1
            given[index] = _Gate.apply(given[index], backward, needs, backward.terms.get(index))
        return backward

    def _droppable(self, given: list[Any]) -> set[int]:
        """Raises if a missing gradient would reach code that eager mode does not run at all."""
        if not self._partly:
            return set()
        if any(
            not given[index].is_leaf or reserved.has_hooks(given[index]) for index in self._partly
        ):
            raise UntraceableError(
                "only some of its results depend on a tensor that has a hook or a history"
            )
        if (wrapper := _data_parallel()) is None:
            return {index for index in self._partly if 0 not in given[index].shape}
        if wrapper.find_unused_parameters:
            raise UntraceableError("DataParallel must see which weights each of its results uses")
        return set()  # it needs a gradient for each weight, and averages into that


@dataclass
class Pass:
    """The backward pass of one call."""

    slots: dict[int, int]
    part_slots: dict[int, list[int]]
    summed: dict[int, Any]  # the leaves whose gradients may be added at once
    homeless: set[int]  # those among them that have no `grad` yet, and are sure to get one
    from_all: _FromAll | None
    used: int = 0  # the results that got a gradient
    # Kept here, as Paddle frees a gate's context before the leaf's hook runs.
    terms: dict[int, reserved.Term] = field(default_factory=dict)

    def begin(self) -> None:
        """Forgets an earlier attempt, since which the leaves may have got other `grad`s."""
        self.used = 0

    def receive(self, result: int) -> None:
        if self.slots and not self.used:
            sums: dict[int, tuple[Any, Any]] = dict.fromkeys(self.slots.values(), (None, None))
            for index, leaf in () if _paddle_grad.is_running() else self.summed.items():
                if index in self.homeless and _can_move_in(leaf):
                    _arrivals.move_in(leaf, _arrivals.homes[id(leaf)].zero_())
                if not _can_take_sums(leaf):
                    continue
                if _is_sent_away(leaf):
                    total = None
                else:
                    leaf._unset_fake_empty()  # or the next gradient would replace the sum
                    total = leaf._grad_ivar()
                sums[self.slots[index]] = total, _arrivals.receiver_in_trace(leaf)
            for index, slots in self.part_slots.items():
                total, _ = sums[self.slots[index]]
                fits = total is not None and total.is_contiguous() and total.place.is_cpu_place()
                sums |= dict.fromkeys(slots, (total if fits else None, None))
            _native.fill_tensor_slots(sums)
        self.used |= 1 << result

    def agree(self) -> None:
        """A rank must keep its piece of a gradient that only another rank's loss has led to."""
        if self.from_all:
            self.used = functools.reduce(int.__or__, self.from_all(self.used))


class _Gate(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Between a leaf and the trace's node, which cannot itself return no gradient."""

    @staticmethod
    def forward(context: Any, leaf: Any, backward: Pass, needs: int, term: Any) -> Any:
        context.facts = leaf.ndim, backward, needs, term
        # Paddle would take a detached tensor for one that was changed in place.
        return paddle._C_ops.view_shape(leaf.contiguous(), leaf.shape)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        rank, backward, needs, term = context.facts
        if gradient.ndim != rank or not backward.used & needs:
            return None
        return gradient if term is None else term.put_aside(gradient)


def _summed_in_place(gradient: _pir.Value) -> _pir.Value:
    """For a weight with several uses. `add` can overwrite a term, and `add_n` cannot."""
    op = gradient.get_defining_op()
    if _pir.kind(op) != "add_n" or not _can_add(gradient.dtype):
        return gradient
    return functools.reduce(paddle.add, items(op.operand_source(0)))


def _can_add(dtype: Any) -> bool:
    return dtype in (paddle.float32, paddle.float64) or paddle.get_device() != "cpu"


def _can_take_sums(tensor: Any) -> bool:
    """Whether autograd would do nothing with its gradient but add it to `grad`."""
    if tensor.stop_gradient or not tensor.is_leaf:
        return False
    if _is_sent_away(tensor):
        return not reserved.has_hooks(tensor)
    if (total := tensor._grad_ivar()) is None or _arrivals.is_taken(tensor):
        return False
    fits = total.is_dense() and total.dtype == tensor.dtype and _can_add(total.dtype)
    return fits and not reserved.has_hooks(tensor)


def _can_move_in(leaf: Any) -> bool:
    """Whether its first gradient may go straight to the room that an optimizer has for it."""
    home = _arrivals.homes.get(id(leaf))
    if home is None or leaf.stop_gradient or leaf._grad_ivar() is not None:
        return False
    return home.dtype == leaf.dtype and _can_add(home.dtype) and not reserved.has_hooks(leaf)


def _is_sent_away(leaf: Any) -> bool:
    """Whether an optimizer takes its gradient straight from the trace."""
    return _arrivals.is_taken(leaf) and _arrivals.receiver_in_trace(leaf) is not None


def _data_parallel() -> Any:
    """The wrapper through which this call came, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    code = paddle.DataParallel.forward.__code__
    return next((frame.f_locals["self"] for frame in frames if frame.f_code is code), None)
