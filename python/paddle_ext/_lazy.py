"""Creates the parameters of a model built under `paddle.LazyGuard` with the values of eager mode.

That takes the same random draws in the same order, also those for parameters that the constructor
has dropped again. `model.parameters()` tells neither, so the initializers are noted as they come,
with the generator's state. Before a constructor draws by itself, the generator is taken past them.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle.base.framework import EagerParamBase

from paddle_ext._paddle import patches

_DRAWS = "_paddle_ext_draws"  # on a parameter: those that its own is among
_PADDING = "_paddle_ext_padding"  # on an embedding's: its first initializer, and the row to clear
_RANDOM_OPS = ("gaussian", "uniform", "randint", "randperm")  # that a constructor may call
_randint = paddle._C_ops.randint


class _Draw(NamedTuple):
    param: weakref.ref[Any]
    shape: list[int]
    dtype: Any
    fill: Callable[[Any, None], object]

    @classmethod
    def of(cls, param: Any) -> _Draw:
        return cls(weakref.ref(param), param.shape, param.dtype, param._init_func)

    def skip(self) -> None:
        """Moves the generator past it, and leaves its parameter the state to come back to."""
        param: Any = self.param()
        if is_lazy(param) and param._init_func is self.fill:
            setattr(param, _DRAWS, _Draws([self]))
        self.discard()

    def discard(self) -> None:
        self.fill(EagerParamBase(self.shape, self.dtype), None)


class _Draws(deque[_Draw]):
    """Initializers that eager mode would have run in a row, from the generator's present state."""

    def __init__(self, draws: Iterable[_Draw] = ()) -> None:
        super().__init__(draws)
        self.state, self.position = paddle.get_rng_state(), _position()
        # Whether something else has had their random numbers, and whether that was a constructor.
        self.are_overtaken = self.by_constructor = False

    def __deepcopy__(self, memo: object) -> None:
        """A parameter's copy has no part in them."""

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not (_latest and _latest[0] is self):
                stack.enter_context(_keeping_generator())
            stack.callback(_latest.extend, list(_latest))
            _latest.clear()  # as a guard may still be open
            paddle.set_rng_state(self.state)
            yield
            self.state, self.position = paddle.get_rng_state(), _position()

    def are_random(self) -> bool:
        with _keeping_generator():
            start = _position()
            for draw in self:
                draw.discard()
                if _position() != start:
                    return True
        return False


_latest: list[_Draws] = []  # those that the generator has yet to pass, if any
_open: list[contextlib.ExitStack] = []  # for each guard that has been entered


def patch() -> None:
    patches.wrap(paddle.LazyGuard, "__enter__", _enter)
    patches.wrap(paddle.LazyGuard, "__exit__", _exit)
    patches.wrap(paddle.nn.initializer.Initializer, "_lazy_init", _note)
    patches.wrap(paddle.nn.Embedding, "__init__", _note_padding)
    patches.wrap(paddle, "seed", _seed)


def require_reproducible(tensors: Sequence[Any]) -> None:
    _check_generator()
    lost = {
        id(draws): draws
        for tensor in tensors
        if (draws := getattr(tensor, _DRAWS, None)) and draws.are_overtaken
        if draws.by_constructor or is_lazy(tensor)
    }
    unnoted = [x for x in tensors if is_lazy(x) and getattr(x, _DRAWS, None) is None]
    if unnoted and _Draws(map(_Draw.of, unnoted)).are_random():
        raise RuntimeError(
            "a weight from LazyGuard is a copy, or was made before paddle_ext was imported, so it "
            "would differ from one device's. Import paddle_ext first, and copy no lazy layer"
        )
    if any(draws.are_random() for draws in lost.values()):
        raise RuntimeError(
            "the model was built under LazyGuard, and other code has used the random generator "
            "before its weights were drawn, so they would differ from one device's. Under the "
            "guard, draw only with initializers or paddle.normal, randn, uniform, rand, randint "
            "and randperm. After it, call parallelize before anything else draws"
        )


def created(tensors: Sequence[Any]) -> Iterator[Any]:
    """Yields each of them, and gives a lazy one its values only just before."""
    waiting = {id(tensor): tensor for tensor in tensors if is_lazy(tensor)}
    yield from [tensor for tensor in tensors if id(tensor) not in waiting]
    while waiting:
        param = next(iter(waiting.values()))
        draws = getattr(param, _DRAWS, None)
        with draws.drawing() if draws else contextlib.nullcontext():
            if draws:
                draw = draws.popleft()
                param = draw.param()
                if id(param) not in waiting or param._init_func is not draw.fill:
                    draw.skip()
                    continue
            _initialize(param)
        yield waiting.pop(id(param))


def is_lazy(tensor: Any) -> bool:
    return getattr(tensor, "_init_func", None) is not None and not tensor._is_initialized()


def _initialize(param: Any) -> None:
    fill, row = vars(param).pop(_PADDING, (None, None))
    is_padded = fill is param._init_func
    param.initialize()
    vars(param).pop(_DRAWS, None)
    if is_padded:
        with paddle.no_grad():
            param[row] = 0.0


@contextlib.contextmanager
def _keeping_generator() -> Iterator[None]:
    state = paddle.get_rng_state()
    try:
        yield
    finally:
        paddle.set_rng_state(state)


def _position() -> list[int]:
    """The generator's next numbers, as its states cannot be compared."""
    with _keeping_generator():
        place = paddle.framework._current_expected_place()
        return list(_randint(0, 1 << 30, [2], paddle.int64, place).tolist())


def _check_generator() -> None:
    if not (_latest and (draws := _latest[0]) and paddle.in_dynamic_mode()):
        _latest.clear()
    elif draws.position != _position():
        draws.are_overtaken, draws.by_constructor = True, draws.by_constructor or bool(_open)
        if not _open:  # or else the rest of the model shares their fate
            _latest.clear()


def _seed(stock: Any, *args: Any, **options: Any) -> Any:
    _check_generator()
    _latest.clear()
    return stock(*args, **options)


def _after_initializers(draw: Any, /, *args: Any, **options: Any) -> Any:
    _check_generator()
    if _latest and not _latest[0].are_overtaken:
        draws = _latest.pop()
        while draws:
            draws.popleft().skip()
    return draw(*args, **options)


def _enter(stock: Any, guard: Any) -> None:
    stock(guard)
    _check_generator()
    ops = paddle._C_ops
    changes = [(ops, op, partial(_after_initializers, getattr(ops, op))) for op in _RANDOM_OPS]
    _open.append(stack := contextlib.ExitStack())
    stack.enter_context(patches.replacing(*changes))


def _exit(stock: Any, guard: Any, *args: Any, **options: Any) -> None:
    stock(guard, *args, **options)
    if _open:
        _check_generator()
        _open.pop().close()


def _note_padding(stock: Any, layer: Any, /, *args: Any, **options: Any) -> None:
    stock(layer, *args, **options)
    if layer._padding_idx is not None and is_lazy(layer.weight):
        setattr(layer.weight, _PADDING, (layer.weight._init_func, layer._padding_idx))


def _note(stock: Any, initializer: Any, param: Any, *args: Any, **options: Any) -> Any:
    result = stock(initializer, param, *args, **options)
    if _open and param._is_initialized():  # so nothing would come back to it
        _after_initializers(param._init_func, param, None)
    elif _open:
        _check_generator()
        _latest[:] = _latest or [_Draws()]
        _latest[0].append(_Draw.of(param))
        setattr(param, _DRAWS, _latest[0])
    return result
