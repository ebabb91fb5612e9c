"""This process's random generators: Paddle's, fleet's, NumPy's and Python's."""

from __future__ import annotations

import json
import random
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker


def capture() -> bytes:
    """As JSON, since loading a pickle could run code."""
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "cpu": core.default_cpu_generator().get_state(),
        "devices": _devices(),
        "device": paddle.get_rng_state(),
        "fleet": get_rng_state_tracker().get_states_tracker(),
    }
    return json.dumps(states, separators=(",", ":"), default=_plain).encode()


def restore(captured: bytes) -> None:
    states = json.loads(captured)
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(states["numpy"])
    core.default_cpu_generator().set_state(_generator_state(states["cpu"]))
    if states["devices"] == _devices():
        paddle.set_rng_state(list(map(_generator_state, states["device"])))
        tracker = get_rng_state_tracker()
        known = states["fleet"].keys() & tracker.states_.keys()
        tracker.set_states_tracker(
            {name: list(map(_generator_state, states["fleet"][name])) for name in known}
        )


def _devices() -> str:
    """Paddle keeps a state for each visible device of the kind in use."""
    return f"{len(paddle.get_rng_state())} {paddle.get_device().partition(':')[0]}"


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value.__getstate__()


def _generator_state(fields: list[Any]) -> Any:
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__(tuple(fields))
    return state
