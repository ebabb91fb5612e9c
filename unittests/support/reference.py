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


class Lamb:
    """In float64. `rates` and `decays` have an entry for each parameter."""

    def __init__(
        self, weights, lr=0.01, decays=None, rates=None, clip=None, betas=(0.9, 0.999), epsilon=1e-6
    ):
        self.weights = [np.array(w, np.float64) for w in weights]
        self.m = [np.zeros_like(w) for w in self.weights]
        self.v = [np.zeros_like(w) for w in self.weights]
        self.steps = [0] * len(weights)
        self.lr, self.clip, self.epsilon = lr, clip, epsilon
        self.decays = decays or [0.01] * len(weights)
        self.rates = rates or [1] * len(weights)
        self.betas = [float(np.float32(beta)) for beta in betas]  # the ops take floats
        self.weight_norm = lambda i, w: np.linalg.norm(w)

    def step(self, grads):
        grads = [None if g is None else np.asarray(g, np.float64) for g in grads]
        b1, b2 = self.betas
        for i, g in enumerate(clipped(grads, self.clip) if self.clip else grads):
            if g is None:
                continue
            self.steps[i] += 1
            self.m[i] = b1 * self.m[i] + (1 - b1) * g
            self.v[i] = b2 * self.v[i] + (1 - b2) * g * g
            m, v = self.m[i] / (1 - b1 ** self.steps[i]), self.v[i] / (1 - b2 ** self.steps[i])
            u = m / (np.sqrt(v) + self.epsilon) + self.decays[i] * self.weights[i]
            w_norm, u_norm = self.weight_norm(i, self.weights[i]), np.linalg.norm(u)
            ratio = w_norm / u_norm if w_norm > 0 and u_norm > 0 else 1
            self.weights[i] = self.weights[i] - self.lr * self.rates[i] * ratio * u
