"""Compares the weights that the update op cannot: frozen ones, and copies in other parts.

The op never sees a frozen weight. Copies get their gradients from different ranks, on a GPU each
with its own rounding, so they are known to be equal only until they are first updated.
"""

from __future__ import annotations

import paddle

from paddle_ext import _host

from ..arguments.groups import STATISTICS
from ..buffers.config import StateConfig
from ..distributed.grid import live_layers


def require_same_weights(config: StateConfig, *, trained_too: bool) -> None:
    """Collective over all parts. Ranks are compared wherever they hold the same piece."""
    everyone = config.everyone
    # By a key that is the same on all ranks that hold these elements of the model.
    own = {str(index): param for index, param in enumerate(config.params)}
    if config.part is not None:
        placed = ((param, config.part.regions[param.name]) for param in config.params)
        own = {f"{param.expert} {region.index} {region.box}": param for param, region in placed}

    def checksums() -> dict[str, tuple[str, int]]:
        return {
            piece: (param.name, _host.checksum(param.handle))
            for piece, param in own.items()
            if trained_too or not param.trained
        }

    firsts: dict[str, tuple[int, int]] = {}
    differing: dict[str, str] = {}
    for rank, held in enumerate(everyone.gather(everyone.together(checksums))):
        for piece, (name, checksum) in held.items():
            first, expected = firsts.setdefault(piece, (rank, checksum))
            if checksum != expected:
                differing.setdefault(piece, f"rank {rank}'s '{name}' is not rank {first}'s")
    if not differing:
        return
    statistics = _statistics()
    excused = everyone.gather(
        [piece for piece, p in own.items() if not p.trained and id(p.handle) in statistics]
    )
    for piece, difference in differing.items():
        if not any(piece in pieces for pieces in excused):
            raise ValueError(
                f"the ranks differ in their weights: {difference}. Load or set weights on every "
                "rank, and leave a frozen one that is meant to differ out of parameters"
            )


def _statistics() -> set[int]:
    """By id. Only its layer tells one from a frozen weight."""
    return {
        id(param)
        for layer in live_layers(paddle.nn.Layer)
        for name, param in vars(layer).get("_parameters", {}).items()
        if name in STATISTICS
    }
