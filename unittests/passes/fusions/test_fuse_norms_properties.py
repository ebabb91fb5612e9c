"""Generated spellings and near misses, against the unfused graph."""

import math
from dataclasses import dataclass

import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.norm_graphs import compare

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")

SHAPE = (4, 4, 4)  # equal sizes let a wrong axis broadcast
FLAWS = ["exponent", "root", "axes", "keepdim", "unbiased", "outside", "shared", "detach", "input"]


@dataclass
class Writer:
    """Writes a norm, choosing anew at every step. The same `choices` give the same graph."""

    choices: list
    centered: bool
    axes: tuple
    dynamic: bool
    dtype: str
    flaw: str | None = None

    def __call__(self, inputs):
        self.next, self.extra = iter(self.choices), []
        x = inputs(*SHAPE, declared=[-1, -1, 4] if self.dynamic else None)
        self.inner = self.pick(self.dtype, "float64") if self.dtype == "float32" else "float32"
        self.inner = "float64" if self.dtype == "float64" else self.inner
        self.shared = x.astype(self.inner)
        self.x, self.inputs = x, inputs
        top = self.top()
        self.has_scale, self.has_bias = self.pick(True, False), self.pick(True, False)
        y = self.scaled(top, self.root_input(top))
        if self.has_bias:
            y = y.astype(self.inner)  # stock Paddle cannot add bfloat16 on every CPU
            y = self.add(y, self.columns().astype(self.inner))
        return [y.astype(self.dtype), *self.extra]

    def pick(self, *options):
        return options[next(self.next) % len(options)]

    def spell(self, *options):
        return self.pick(*options)()

    def add(self, a, b):
        return self.spell(lambda: a + b, lambda: b + a)

    def times(self, a, b):
        return self.spell(lambda: a * b, lambda: b * a)

    def input(self):
        return self.spell(lambda: self.shared, lambda: self.x.astype(self.inner))

    def average(self, x, axes=None, keepdim=True):
        axes = [axis - self.pick(0, 3) for axis in axes or self.axes]
        length = math.prod(x.shape[axis] for axis in axes)
        if min(x.shape[axis] for axis in axes) < 0:
            return x.mean(axes, keepdim)
        return self.spell(
            lambda: x.mean(axes, keepdim),
            lambda: x.sum(axes, keepdim=keepdim) / length,
            lambda: x.sum(axes, keepdim=keepdim) / paddle.full([1], length, x.dtype),
        )

    def top(self):
        if not self.centered:
            return self.input()
        center = self.average(self.input())
        return self.spell(lambda: self.input() - center, lambda: self.add(self.input(), -center))

    def variance(self, top):
        if self.flaw == "unbiased":
            return self.input().var(self.axes, keepdim=True)
        if self.centered and not self.flaw and self.pick(True, False, False):
            return self.input().var(self.axes, unbiased=False, keepdim=True)
        d = self.spell(lambda: top, self.top)
        if self.flaw == "input":
            d = self.inputs(*SHAPE).astype(self.inner)
        power = self.pick(4, 6) if self.flaw == "exponent" else 2
        options = [lambda: d**power, lambda: d.pow(float(power))]
        squares = self.spell(*options, *[d.square, lambda: d * d] * (power == 2))
        if self.flaw == "shared":
            self.extra.append(squares)
        axes = self.pick((0,), (1,), (0, 2)) if self.flaw == "axes" else self.axes
        variance = self.average(squares, axes, self.flaw != "keepdim")
        return variance.detach() if self.flaw == "detach" else variance

    def root_input(self, top):
        variance = self.variance(top)
        self.epsilon = epsilon = self.pick(0.25, 1e-2, 1e-5)
        if self.flaw == "outside":
            return variance
        constant = self.spell(
            lambda: epsilon,
            lambda: paddle.full([], epsilon, self.inner),
            lambda: paddle.to_tensor([epsilon], self.inner),
            lambda: paddle.full_like(variance, epsilon),
            lambda: paddle.full([1], epsilon, "float64").astype(self.inner),
        )
        return self.add(variance, constant)

    def columns(self):
        shape = SHAPE[self.axes[0] :]
        return self.spell(
            lambda: self.inputs(*shape),
            lambda: (1 + self.inputs(*shape).astype(self.inner)).astype(self.dtype),
            lambda: self.inputs(*shape, declared=[-1] * len(shape)),
            lambda: self.inputs(math.prod(shape)).reshape([1, *shape]),
            lambda: self.inputs(*shape).clone(),
        )

    def scaled(self, top, shifted):
        def root():
            if self.flaw == "root":
                return shifted**0.25
            value = self.spell(shifted.sqrt, lambda: shifted**0.5)
            return value + self.epsilon if self.flaw == "outside" else value

        def inverse():
            direct = [shifted.rsqrt, lambda: shifted.pow(-0.5)] * (not self.flaw)
            return self.spell(lambda: 1 / root(), lambda: root().reciprocal(), *direct)

        def unit(above=top):
            return self.spell(lambda: above / root(), lambda: self.times(above, inverse()))

        if not self.has_scale:
            return unit()
        w = self.columns()
        return self.spell(
            lambda: self.times(unit().astype(self.dtype), w),
            lambda: self.times(unit(), w.astype(self.inner)),
            lambda: unit(self.times(top, w.astype(self.inner))),
            lambda: self.times(top, self.times(inverse(), w.astype(self.inner))),
        )


def writers(flaws):
    return st.builds(
        Writer,
        # A seed, as Hypothesis's own lists are mostly zeros.
        choices=st.randoms(use_true_random=True).map(lambda r: r.choices(range(60), k=80)),
        centered=st.booleans(),
        axes=st.sampled_from([(2,), (1, 2)]),
        dynamic=st.booleans(),
        dtype=st.sampled_from(["float32", "float64", "bfloat16"]),
        flaw=st.sampled_from(flaws),
    )


def check_spelling(writer):
    outcome = compare(writer, writer.dtype)
    assert outcome.report.skipped == []
    (entry,) = outcome.report.fused
    assert entry.kind == ("layer_norm" if writer.centered else "rms_norm")
    assert entry.begin_norm_axis == writer.axes[0]
    assert entry.epsilon == pytest.approx(writer.epsilon, rel=1e-7)
    assert entry.has_scale == writer.has_scale
    assert entry.has_bias == (writer.has_bias and writer.centered)
    assert not {"mean", "sqrt", "rsqrt", "multiply", "divide", "numel"} & set(outcome.kinds)


def check_near_miss(writer):
    report = compare(writer, writer.dtype, tolerance=1e-6).report
    assert report.fused == []
    assert len(report.skipped) == 1


@pytest.mark.parametrize("count", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("check", "flaws"), [(check_spelling, [None]), (check_near_miss, FLAWS)], ids=["norm", "miss"]
)
def test_generated(check, flaws, count):
    settings(max_examples=count)(given(writers(flaws))(check))()
