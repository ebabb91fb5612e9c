"""Checks that a random op draws from Paddle's generator, and from nothing else."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import paddle
from paddle.base import core

from paddle_ext.testing._arrays import MismatchError
from paddle_ext.testing._case import SEED, Case

_TRIES = 8  # a small result may well come twice


@contextmanager
def keeping_generators() -> Iterator[None]:
    host, devices = core.default_cpu_generator().get_state(), paddle.get_rng_state()
    try:
        yield
    finally:
        core.default_cpu_generator().set_state(host)
        paddle.set_rng_state(devices)


def check_random(case: Case) -> None:
    def results(seed: int | None, threads: int = 1) -> list[bytes]:
        tensors = [paddle.to_tensor(array) for array in case.inputs]
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(threads)):
            return [tensor.numpy().tobytes() for tensor in case.op(tensors, seed).values()]

    cure = "draw from paddle_ext::NewRandom(dev_ctx)"
    first = results(SEED)
    if results(SEED) != first:
        raise MismatchError(f"paddle.seed does not repeat its results; {cure}")
    if results(SEED, threads=3) != first:
        raise MismatchError(f"its results depend on the number of threads; {cure}")
    if all(results(None) == first for _ in range(_TRIES)):
        raise MismatchError(f"every call gives the same results; {cure} in each call")
    if all(results(SEED + step) == first for step in range(1, _TRIES)):
        raise MismatchError(f"every seed gives the same results; {cure}")
