"""LayerNorm and RMSNorm in float64, and inputs for them. Nothing here uses paddle_ext or Paddle."""

from dataclasses import dataclass

import numpy as np

from support import reference

KINDS = ["layer_norm", "rms_norm"]
DTYPES = ["float32", "float64", "float16", "bfloat16"]
# Half the distance from 1 to the next value.
ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}

# The mean and spread of rows that a plain formula gets wrong, and a value to plant in the first.
HARD_ROWS = {
    "large mean": (1e4, 1, None),
    "few digits": (-1e7, 1, None),
    "constant": (0.1, 0, None),
    "zero": (0, 0, None),
    "squares overflow": (1e30, 1e28, None),
    "huge and constant": (3e36, 0, None),
    "outlier": (1e4, 1, 0),
    "inf": (0, 1, np.inf),
    "nan": (0, 1, np.nan),
}


@dataclass
class Case:
    """Arrays as they are stored, where x and out_grad are matrices."""

    kind: str
    x: np.ndarray
    scale: np.ndarray | None
    bias: np.ndarray | None
    out_grad: np.ndarray
    epsilon: float = 1e-5

    @classmethod
    def random(cls, kind, rows, width, dtype="float32", columns=None, mean=0.0, spread=1.0):
        """`columns` has the dtypes of the scale and the bias, or None for one that is absent."""
        random = np.random.default_rng([rows, width])
        x, out_grad = random.standard_normal((2, rows, width))
        scale, bias = (
            d and reference.stored(random.standard_normal(width), d) for d in columns or [dtype] * 2
        )
        x, out_grad = (reference.stored(a, dtype) for a in (mean + spread * x, out_grad))
        return cls(kind, x, scale, bias if kind == "layer_norm" else None, out_grad)

    @classmethod
    def hard(cls, kind, name, rows, width):
        mean, spread, planted = HARD_ROWS[name]
        case = cls.random(kind, rows, width, mean=mean, spread=spread)
        if planted is not None:
            case.x[0, 0] = planted
        return case

    def inputs(self):
        named = {"x": self.x, "scale": self.scale, "bias": self.bias}
        return {name: array for name, array in named.items() if array is not None}

    def expected(self):
        """The output and each input's gradient, and beside each the size of the terms it sums."""
        # Wider than float64 where the platform has it, and so a reference for that too.
        x, incoming, scale, bias = (
            absent if array is None else reference.loaded(array).astype(np.longdouble)
            for array, absent in [(self.x, 0), (self.out_grad, 0), (self.scale, 1), (self.bias, 0)]
        )

        def mean(values):
            return values.sum(1, keepdims=True) / values.shape[1]

        def centred(values):
            return values - mean(values) if self.kind == "layer_norm" else values

        d = centred(centred(x))
        inverse = 1 / np.sqrt(mean(d * d) + self.epsilon)
        unit, g = d * inverse, incoming * scale
        size = 1 + abs(unit)
        results = {
            "out": (unit * scale + bias, size * abs(scale) + abs(bias)),
            "x": (
                (centred(g) - unit * mean(g * unit)) * inverse,
                (abs(g) + size * mean(abs(g) * size)) * inverse,
            ),
            "scale": ((incoming * unit).sum(0), (abs(incoming) * size).sum(0)),
            "bias": (incoming.sum(0), abs(incoming).sum(0)),
        }
        return {name: results[name] for name in ["out", *self.inputs()]}

    def check(self, results):
        """Each result must be the exact one, but for 16 roundings of its terms and its own."""
        with np.errstate(all="ignore"):
            expected = self.expected()
        arithmetic = ROUNDING["float64" if self.x.dtype == np.float64 else "float32"]
        for name, actual in results.items():
            like = self.inputs().get(name, self.x)
            assert (actual.dtype, actual.size) == (like.dtype, like.size), name
            exact, terms = expected[name]
            dtype = like.dtype.name.replace("uint16", "bfloat16")
            least = (
                2.0**-25 if dtype == "float16" else np.finfo(np.float32).tiny * (dtype != "float64")
            )
            allowed = 16 * arithmetic * terms + ROUNDING[dtype] * abs(exact) + least
            actual, finite = reference.loaded(actual).reshape(like.shape), np.isfinite(exact)
            np.testing.assert_array_equal(np.isfinite(actual), finite, err_msg=name)
            excess = abs(actual[finite] - exact[finite]) - allowed[finite]
            assert not (excess > 0).any(), f"{name} is {excess.max():.3g} beyond its tolerance"
