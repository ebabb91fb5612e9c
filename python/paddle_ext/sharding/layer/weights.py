"""A Layer's parameters, each of which becomes this rank's piece."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from paddle_ext import _host, _lazy, _paddle
from paddle_ext._host import Array
from paddle_ext._optimizer.arguments.groups import STATISTICS
from paddle_ext._optimizer.distributed import layout
from paddle_ext._paddle import patches
from paddle_ext._pir.partitioned import MARK

from .. import marks, zero
from ..mesh import Axes, Mesh, Shape, Sharding, axes_of, show, whole
from ..run.job import Job


@dataclass(frozen=True, eq=False)
class Weight:
    name: str  # the first of its structured names
    tensor: Any
    shape: Shape  # of the whole
    compute: Sharding  # as a trace's ops take it
    stored: Sharding  # as the parameter holds it


class Weights:
    def __init__(
        self, model: nn.Layer, mesh: Mesh, data_axis: str | None, shard_parameters: bool
    ) -> None:
        """Changes and communicates nothing."""
        self.job, self.data_axis, self._model = Job(mesh), data_axis, model
        self.model_axes = mesh.ordered(mesh.sizes.keys() - {data_axis})
        # Along these, ranks hold the same pieces and have yet to average their gradients.
        self.replicas: Axes = () if shard_parameters or not data_axis else mesh.ordered([data_axis])
        # Along these, ranks need each other to run the model.
        self.parts = mesh.ordered(mesh.sizes.keys() - set(self.replicas))
        self.notes: list[str] = []
        self.seem_whole = False  # to the model's code
        self._by_id: dict[int, Weight] = {}
        uncut = _read_from_elsewhere(model)
        for name, tensor in model.named_parameters():
            shape = tuple(tensor.shape)
            stored = compute = self._marked(name, tensor)
            is_state = tensor.stop_gradient and name.rpartition(".")[2] in STATISTICS
            if is_state or id(tensor) in uncut:
                self.notes += [f"'{name}' stays whole, as its layer needs it so"] * any(stored)
                stored = compute = whole(tensor.ndim)
            elif shard_parameters and data_axis and "float" in _host.dtype_name(tensor.dtype):
                stored = zero.stored_sharding(shape, compute, mesh, data_axis)
            self._by_id[id(tensor)] = Weight(name, tensor, shape, compute, stored)

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._by_id.values())

    def of(self, tensor: Any) -> Weight | None:
        return self._by_id.get(id(tensor))

    @property
    def batches(self) -> tuple[int, int]:
        """This rank's place along the data axis, and the size of that."""
        axis = self.data_axis
        return (0, 1) if axis is None else (self.job.place[axis], self.job.mesh.sizes[axis])

    def cut(self) -> None:
        """Collective. Keeps this rank's piece of the first rank's values, one tensor at a time."""
        job = self.job
        buffers = [tensor for tensor in self._model.buffers() if tensor._is_initialized()]
        self._require_same_model(buffers)
        for tensor in _lazy.created([weight.tensor for weight in self]):
            tensor.clear_gradient(False)
            self._keep(tensor, self._by_id[id(tensor)].stored)
        for tensor in buffers:
            self._keep(tensor, whole(tensor.ndim))

        division = layout.Division(
            job.along(self.replicas),
            tuple(job.mesh.members(job.place, self.replicas)),
            job.along(self.parts),
            f"{job.mesh} {job.mesh.ranks} " + " ".join(show(weight.stored) for weight in self),
            self.batches,
        )
        for weight in self:
            box = job.mesh.box(weight.shape, weight.stored, job.place)
            is_copy = any(job.place[a] for a in self.parts if a not in axes_of(weight.stored))
            edges = tuple((cut.start, cut.stop) for cut in box)
            placed = layout.Layout(division, weight.shape, edges, is_copy)
            setattr(weight.tensor, layout.ATTRIBUTE, placed)

    def whole(self, tensor: Any) -> Any:
        """Collective. A new tensor, unless this one is whole."""
        if (weight := self.of(tensor)) is None or not any(weight.stored):
            return tensor
        result = paddle.empty([0], tensor.dtype)
        _fill(result, self.job.joined(_host.view(tensor), weight.shape, weight.stored))
        return result

    def whole_state_dict(self, keep: bool = True) -> dict[str, Any]:
        """Collective. A rank that does not `keep` the tensors only helps the others."""
        tensors = self._model.state_dict(use_hook=False)
        distinct = {id(tensor): tensor for tensor in tensors.values()}
        wholes = zip(distinct, map(self.whole, distinct.values()), strict=True)
        # Copies, as a mix of views and copies would be no state of the model after its next step.
        cpu = paddle.CPUPlace()
        gathered = {key: tensor.detach()._copy_to(cpu, True) for key, tensor in wholes if keep}
        return {name: gathered[id(tensor)] for name, tensor in tensors.items() if keep}

    def set_state_dict(
        self,
        state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]],
        use_structured_name: bool = True,
    ) -> Any:
        """As `Layer.set_state_dict`, from whole tensors, of which it holds one at a time."""
        weights = {
            name if use_structured_name else tensor.name: self.of(tensor)
            for name, tensor in self._model.state_dict(use_hook=False).items()
        }
        pieces = {}
        for key, given in state_dict.items() if hasattr(state_dict, "items") else state_dict:
            if (weight := weights.get(key)) is None or not any(weight.stored):
                pieces[key] = given if key in weights else None
            elif (shape := (values := np.asarray(given)).shape) == weight.shape:
                pieces[key] = self.job.piece_of(values, weight.stored).copy()
            else:
                raise ValueError(
                    f"'{key}' has shape {list(weight.shape)}, but was given as {list(shape)}. A "
                    "parallelized model takes whole tensors, such as those of "
                    "sharding.whole_state_dict"
                )
        return type(self._model).set_state_dict(self._model, pieces, use_structured_name)

    @contextlib.contextmanager
    def looking_whole(self) -> Iterator[None]:
        """For tracing: each cut parameter has its whole shape, and no values."""
        with self._seeming_whole() as stack:
            for weight in filter(lambda each: any(each.stored), self):
                dense = weight.tensor.get_tensor()
                stack.callback(dense._share_data_with, _paddle.alias(dense))
                dense._clear()
                dense._set_dims(list(weight.shape))
            yield

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """For eager mode with no gradients: a layer gathers a parameter whenever it reads one."""
        attribute, listed = nn.Layer.__getattr__, nn.ParameterList
        item, items = listed.__getitem__, listed.__iter__
        changes = (
            (nn.Layer, "__getattr__", lambda layer, name: self._read(attribute(layer, name))),
            (listed, "__getitem__", lambda layer, index: self._read(item(layer, index))),
            (listed, "__iter__", lambda layer: map(self._read, items(layer))),
        )
        with self._seeming_whole(), patches.replacing(*changes):
            yield
        while self._wanted(None):  # this rank has failed, or has had less to read
            pass

    def _read(self, tensor: Any) -> Any:
        if (weight := self.of(tensor)) is None or not any(weight.stored):
            return tensor
        return self._wanted(weight)[weight.name]

    def _wanted(self, own: Weight | None) -> dict[str, Any]:
        """Collective. Gathers each weight that some rank asks for, by name."""
        names = set(self.job.along(self.parts).gather(own and own.name))
        return {weight.name: self.whole(weight.tensor) for weight in self if weight.name in names}

    @contextlib.contextmanager
    def _seeming_whole(self) -> Iterator[contextlib.ExitStack]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "seem_whole", self.seem_whole)
            self.seem_whole = True
            yield stack

    def _marked(self, name: str, tensor: Any) -> Sharding:
        if (mark := getattr(tensor, MARK, None)) is None:
            return whole(tensor.ndim)
        sharding, note = marks.decode(mark, f"'{name}'", tuple(tensor.shape), self.job.mesh)
        if self.data_axis in axes_of(sharding):
            raise ValueError(
                f"'{name}' is marked with the data axis '{self.data_axis}'. To store weights in "
                "pieces along that axis, pass shard_parameters=True"
            )
        if tensor.is_complex() and any(sharding):
            raise TypeError(f"'{name}' is complex, and cannot be sharded")
        self.notes += [note] * bool(note)
        return sharding

    def _require_same_model(self, buffers: list[Any]) -> None:
        own = [f"the mesh {self.job.mesh} {self.job.mesh.ranks} and data_axis={self.data_axis!r}"]
        own += [
            f"'{w.name}' as {_host.dtype_name(w.tensor.dtype)}{list(w.shape)} {show(w.stored)}"
            for w in self
        ]
        own += [f"a buffer of shape {tensor.shape}" for tensor in buffers]
        first, *others = self.job.everyone.gather([*own, "no more tensors"])
        for rank, theirs in enumerate(others, 1):
            for one, other in zip(first, theirs, strict=False):
                if one != other:
                    raise ValueError(
                        f"the ranks built different models: rank 0 has {one}, but rank {rank} "
                        f"has {other}"
                    )

    def _keep(self, tensor: Any, sharding: Sharding) -> None:
        everyone = self.job.everyone
        differs = len(set(everyone.gather(_host.checksum(tensor)))) > 1
        if differs or any(sharding):
            values = _host.view(tensor)
            values = everyone.from_first(values) if differs else values
            _fill(tensor, self.job.piece_of(values, sharding))


def _read_from_elsewhere(model: nn.Layer) -> set[int]:
    """The ids of the parameters that Paddle's layers keep in a list, which `gathering` misses."""
    layers = model.sublayers(include_self=True)
    recurrent = (layer for layer in layers if isinstance(layer, nn.layer.rnn.RNNBase))
    return {id(param) for layer in recurrent for param in layer.parameters()}


def _fill(tensor: Any, values: Array) -> None:
    """Gives it new memory, so that a piece does not keep that of the whole."""
    dense = tensor.get_tensor()
    dense._clear()
    dense.set(values, _paddle.default_place())
