"""One rank's optimizer state on the device, laid out as the init op does it."""

import harness
import numpy as np

from support import reference
from support.gpu.device import dtype_of

OPTIONS = {
    "rule": "LAMB",
    "amsgrad": False,
    "own": None,  # beta1, beta2 and epsilon for each parameter
    "beta1": 0.9,
    "beta2": 0.999,
    "epsilon": 1e-6,
    "max_grad_norm": 0,
    "max_tensor_norm": 0,
    "low": -np.inf,
    "high": np.inf,
    "unclipped": (),
    "clip_after_reduce": True,
    "grad_scaled_by_nranks": False,
    "use_master_norm": True,
    "accumulation_steps": 1,
    "shared_beta_pow": False,
    "nranks": 1,
    "nshards": 1,
    "part": 0,
    "nparts": 1,
    "model_size": 0,
    "model_indices": None,
    "settings_hash": 0,
    "copies": (),
}


class FlatGroup:
    """The buffers of the float32 or of the half parameters."""

    def __init__(self, device, sizes, dtype, accumulated_dtype, unit, shard, nshards):
        ends = np.cumsum([-(-size // unit) * unit for size in sizes.values()], dtype=int).tolist()
        self.places = {i: (b, sizes[i]) for i, b in zip(sizes, [0, *ends], strict=False)}
        self.shard_size = -(-max(ends, default=0) // (unit * nshards)) * unit
        self.shard = (shard * self.shard_size, (shard + 1) * self.shard_size)
        total = self.shard_size * nshards
        self.weights, self.grads = device.zeros(total, dtype), device.zeros(total, dtype)
        self.accumulated = device.zeros(
            total if accumulated_dtype else 0, accumulated_dtype or dtype
        )
        self.masters = self.weights if dtype == "float32" else device.zeros(total, "float32")
        self.moment1, self.moment2 = (device.zeros(self.shard_size, "float32") for _ in range(2))

    def fields(self):
        spans = {name: getattr(self, name).span for name in ("weights", "grads", "accumulated")}
        arrays = {name: getattr(self, name).address for name in ("masters", "moment1", "moment2")}
        return {**spans, **arrays, "shard": self.shard, "moment2_max": 0}

    def owned(self, name):
        """The shard of a buffer, by parameter, with NaN for what other ranks own."""
        values = getattr(self, name).read()
        whole = np.full(self.weights.size, np.nan, "f")
        whole[slice(*self.shard)] = values[slice(*self.shard)] if name == "masters" else values
        return {i: whole[begin : begin + size] for i, (begin, size) in self.places.items()}


class Optimizer:
    """`unit` is the alignment in elements. With 1, nothing is aligned."""

    def __init__(
        self, device, weights, rates=None, decays=None, unit=1, shard=0, accumulate_in=None, **given
    ):
        assert given.keys() <= OPTIONS.keys()
        self.device, self.count, options = device, len(weights), {**OPTIONS, **given}
        self.half = [int(w.itemsize == 2) for w in weights]
        half_dtype = next((dtype_of(w) for w in weights if w.itemsize == 2), "float16")
        self.groups = [
            FlatGroup(
                device,
                {i: w.size for i, w in enumerate(weights) if self.half[i] == half},
                dtype,
                options["accumulation_steps"] > 1 and ((half and accumulate_in) or "float32"),
                unit,
                shard,
                options["nshards"],
            )
            for half, dtype in enumerate(["float32", half_dtype])
        ]
        for i, values in enumerate(weights):
            self.view("weights", i).write(values)
        harness.convert(self.groups[1].masters.span, self.groups[1].weights.span, device.stream)

        powers = 1 if options["shared_beta_pow"] else self.count
        common = (options["beta1"], options["beta2"], options["epsilon"])
        own = options["own"] or [common] * self.count
        self.scalars = {
            "beta1_pow": device.put(np.float32([values[0] for values in own[:powers]])),
            "beta2_pow": device.put(np.float32([values[1] for values in own[:powers]])),
            "step": device.zeros(1, "int64"),
            "learning_rate": device.put(np.float32([0.01])),
            "loss_scale": device.put(np.float32([1])),
            "found_inf": device.empty(1, "uint8"),
            "accumulated_any": device.zeros(self.count, "uint8"),
            "skip_update": device.zeros(1, "uint8"),
            "grad_norm": device.zeros(1, "float32"),
            "skipped_steps": device.zeros(2, "int64"),
        }
        self.params = [
            {
                "index": i,
                "half": bool(self.half[i]),
                "elements": (begin, begin + size),
                "rate": rates[i] if rates else 1,
                "decay": decays[i] if decays else 0.01,
                **dict(zip(("beta1", "beta2", "epsilon"), own[i], strict=True)),
                "clipped": i not in options["unclipped"],
                "copy": i in options["copies"],
                "model_index": (options["model_indices"] or range(self.count))[i],
                "settings_hash": 0,
            }
            for group in self.groups
            for i, (begin, size) in group.places.items()
        ]
        self.buffers = [group.fields() for group in self.groups]
        for group, fields in zip(self.groups, self.buffers, strict=True):
            if options["amsgrad"]:
                fields["moment2_max"] = device.zeros(group.shard_size, "float32").address
        self.fields = {**options, **{name: array.address for name, array in self.scalars.items()}}
        self.bind()

    def bind(self):
        self.native = harness.Optimizer(self.fields, self.buffers, self.params)
        self.workspace = self.device.empty(self.native.workspace_bytes(), "uint8")

    def view(self, name, i):
        group = self.groups[self.half[i]]
        return getattr(group, name).part(*group.places[i])

    def set_grads(self, grads, offset=None):
        """None is a missing gradient. With an `offset`, they lie outside the flat buffers."""
        addresses = [0] * self.count
        for i, grad in enumerate(grads):
            if grad is not None:
                home = self.view("grads", i)
                home = home if offset is None else self.device.empty(home.size, home.dtype, offset)
                addresses[i] = home.write(reference.stored(grad, home.dtype)).address
        self.native.set_grads(addresses)

    def launch(self, world=None, shards=None, replicas=None, parts=None):
        """Returns whether this call was the last of an accumulation."""
        topology = (world, shards, replicas, parts)
        return self.native.step(self.workspace.span, self.device.stream, *topology)

    def step(self, grads, *topology):
        """Returns found_inf."""
        self.set_grads(grads)
        self.launch(*topology)
        return self["found_inf"] != 0

    def __getitem__(self, name):
        values = self.scalars[name].read().tolist()
        return values[0] if len(values) == 1 else values

    def __setitem__(self, name, value):
        self.scalars[name].write([value])

    def weights(self):
        flat = [group.weights.read() for group in self.groups]
        places = [self.groups[half].places[i] for i, half in enumerate(self.half)]
        return [flat[h][b : b + size] for h, (b, size) in zip(self.half, places, strict=True)]

    def owned(self, name):
        found = {**self.groups[0].owned(name), **self.groups[1].owned(name)}
        return [found[i] for i in range(self.count)]

    def snapshot(self):
        """All that a skipped step must leave alone."""
        names = ("weights", "masters", "moment1", "moment2")
        arrays = [getattr(group, name) for group in self.groups for name in names]
        arrays += [self.scalars[name] for name in ("beta1_pow", "beta2_pow", "step")]
        return [array.read().tobytes() for array in arrays]

    def assert_matches(self, expected, exchange=lambda own: [own], atol=1.5e-6, rtol=2e-6):
        """`exchange` collects the shards. Moments show a wrong scale, which weights would not."""
        state = {}
        for name in ("masters", "moment1", "moment2"):
            shards = exchange(self.owned(name))
            state[name] = [np.fmax.reduce(pieces) for pieces in zip(*shards, strict=True)]
        for i, weights in enumerate(self.weights()):
            masters = state["masters"][i]
            np.testing.assert_allclose(masters, expected.weights[i], rtol=0, atol=atol)
            np.testing.assert_array_equal(weights, reference.stored(masters, dtype_of(weights)))
            for name, moment in (("moment1", expected.m[i]), ("moment2", expected.v[i])):
                limit = rtol * np.abs(moment).max()
                np.testing.assert_allclose(state[name][i], moment, rtol=0, atol=limit)
