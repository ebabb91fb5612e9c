"""Independent models of the layout and of the update. Nothing here uses paddle_ext or Paddle."""

import numpy as np


def layout(sizes, half, decayed, alignment, rank, nranks):
    """Labels every element of the buffers with its parameter, and reads the answers off that."""
    order, offsets, info, shards, totals = [], [0], [], [], []
    for is_half, element_size in ((False, 4), (True, 2)):
        unit = (alignment if alignment > 0 else 128) // element_size
        group = [i for i in range(len(sizes)) if half[i] == is_half]
        group = [i for i in group if decayed[i]] + [i for i in group if not decayed[i]]
        labels = []
        for i in group:
            labels += [i] * sizes[i]
            while len(labels) % (unit * nranks if i == group[-1] else unit):
                labels.append(i)
            offsets.append(sum(totals) + len(labels))
        mine = labels[rank * len(labels) // nranks : (rank + 1) * len(labels) // nranks]
        local = list(dict.fromkeys(mine))
        first = len(order) + (group.index(local[0]) if local else 0)
        info += [first, len(local), len(group), sum(bool(decayed[i]) for i in local)]
        shards.append([0, *np.cumsum([mine.count(i) for i in local], dtype=int).tolist()])
        order += group
        totals.append(len(labels))
    return {"order": order, "offsets": offsets, "info": info, "shards": shards, "totals": totals}


def rounded(values, dtype):
    """The nearest value of `dtype`, ties to even, as float64."""
    values = np.asarray(values, np.float64)
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(dtype).astype(np.float64)
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def stored(values, dtype):
    """As Paddle and the kernels hold `dtype` in NumPy."""
    exact = rounded(values, dtype)
    if dtype != "bfloat16":
        return exact.astype(dtype)
    return np.asarray(np.asarray(exact, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def loaded(values):
    """The inverse of `stored`."""
    if values.dtype == np.uint16:
        values = np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return np.asarray(values, np.float64)


def global_norm(grads):
    return np.sqrt(sum(np.sum(np.square(g, dtype=np.float64)) for g in grads if g is not None))


def clipped(grads, limit):
    factor = min(1, limit / (global_norm(grads) + 1e-6))
    return [None if g is None else g * factor for g in grads]


def _power(beta, steps):
    """As the state keeps it, in float32 like Paddle's. 1 minus it has few digits left."""
    return float(np.cumprod(np.full(steps, beta, np.float32))[-1])


class AdamW:
    """In float64. `rates`, `decays` and `own` have an entry for each parameter.

    `own` replaces beta1, beta2 and epsilon. `clip` limits the global norm, `tensor_clip` each
    tensor's and `bounds` each element, but for the parameters in `unclipped`.
    """

    EPSILON = 1e-8

    def __init__(
        self,
        weights,
        lr=0.01,
        decays=None,
        rates=None,
        clip=None,
        betas=(0.9, 0.999),
        epsilon=None,
        *,
        own=None,
        amsgrad=False,
        tensor_clip=None,
        bounds=None,
        unclipped=(),
    ):
        self.weights = [np.array(w, np.float64) for w in weights]
        self.m, self.v, self.v_max = ([np.zeros_like(w) for w in self.weights] for _ in range(3))
        self.steps = [0] * len(weights)
        self.lr, self.epsilon = lr, self.EPSILON if epsilon is None else epsilon
        self.decays = decays or [0.01] * len(weights)
        self.rates = rates or [1] * len(weights)
        self.betas, self.own, self.amsgrad = betas, own, amsgrad
        self.clip, self.tensor_clip, self.bounds = clip, tensor_clip, bounds
        self.unclipped = unclipped

    def clipped(self, grads):
        own = {i: g for i, g in enumerate(grads) if g is not None and i not in self.unclipped}
        if self.clip:
            own = dict(zip(own, clipped(own.values(), self.clip), strict=True))
        if limit := self.tensor_clip:
            own = {i: g * limit / max(global_norm([g]), limit) for i, g in own.items()}
        if self.bounds:
            own = {i: np.clip(g, *self.bounds) for i, g in own.items()}
        return [own.get(i, g) for i, g in enumerate(grads)]

    def trust(self, i, direction):
        return 1

    def step(self, grads):
        grads = [None if g is None else np.asarray(g, np.float64) for g in grads]
        for i, g in enumerate(self.clipped(grads)):
            if g is None:
                continue
            *betas, epsilon = self.own[i] if self.own else (*self.betas, self.epsilon)
            b1, b2 = (float(np.float32(beta)) for beta in betas)  # the ops take floats
            self.steps[i] += 1
            self.m[i] = b1 * self.m[i] + (1 - b1) * g
            self.v[i] = b2 * self.v[i] + (1 - b2) * g * g
            self.v_max[i] = np.maximum(self.v_max[i], self.v[i])
            m = self.m[i] / (1 - _power(b1, self.steps[i]))
            v = (self.v_max if self.amsgrad else self.v)[i] / (1 - _power(b2, self.steps[i]))
            u = m / (np.sqrt(v) + epsilon) + self.decays[i] * self.weights[i]
            self.weights[i] = self.weights[i] - self.lr * self.rates[i] * self.trust(i, u) * u


class Lamb(AdamW):
    EPSILON = 1e-6

    def weight_norm(self, i, weight):
        return np.linalg.norm(weight)

    def trust(self, i, direction):
        w_norm, u_norm = self.weight_norm(i, self.weights[i]), np.linalg.norm(direction)
        return w_norm / u_norm if w_norm > 0 and u_norm > 0 else 1


RULES = {"LAMB": Lamb, "AdamW": AdamW}
