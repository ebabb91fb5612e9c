"""How each weight is cut along the data axis, and which weights are gathered together."""

from __future__ import annotations

from collections import Counter
from typing import Any

from paddle import nn

from ..mesh import Mesh, Shape, Sharding, with_axes

_EVEN_ENOUGH = 1.125  # the longest piece over the mean one


def stored_sharding(shape: Shape, sharding: Sharding, mesh: Mesh, data_axis: str) -> Sharding:
    """`sharding` with one dimension cut further, unless a piece would then be empty.

    An early dimension is best, since its pieces are few runs of memory.
    """
    ranks, waste = mesh.sizes[data_axis], {}
    for dim, (size, axes) in enumerate(zip(shape, sharding, strict=True)):
        if ranks > 1 and 0 not in shape and (length := size // mesh.count(axes)) >= ranks:
            waste[dim] = max(-(-length // ranks) * ranks / length, _EVEN_ENOUGH)
    if not waste:
        return sharding
    dim = min(waste, key=waste.__getitem__)
    return with_axes(sharding, dim, (*sharding[dim], data_axis))


def layers_of(model: Any) -> dict[int, str]:
    """The name of each parameter's layer, by the parameter's id. A tied one is its first owner's.

    A layer is an item of a list that has others of its class, with all that is inside it. Outside
    those, the parameters that one sublayer owns itself are a layer.
    """
    found: dict[int, str] = {}

    def add(layer: Any, path: tuple[str, ...], *, is_repeated: bool) -> None:
        for param in layer.parameters(include_sublayers=is_repeated):
            found.setdefault(id(param), ".".join(path) or "the model's own")
        children = {} if is_repeated else dict(layer.named_children())
        is_list = isinstance(layer, (nn.LayerList, nn.Sequential, nn.LayerDict))
        classes = Counter(map(type, children.values()))
        for name, child in children.items():
            add(child, (*path, name), is_repeated=is_list and classes[type(child)] > 1)

    add(model, (), is_repeated=False)
    return found
