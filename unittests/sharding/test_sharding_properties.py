"""Generated programs, meshes and marks give the answer of the unsharded run."""

import math

import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.partitioned import Feeds, assert_same_as_unsharded, executor, mesh_of, new_program

import paddle_ext
from paddle_ext import sharding
from paddle_ext.sharding.stages import backward

MESHES = [{"x": 2}, {"x": 3}, {"x": 2, "y": 2}, {"x": 3, "y": 2}, {"x": 2, "y": 1, "z": 2}]


class Builder:
    """Each `op_` method takes a float64 tensor of rank 1 or more, and returns another tensor."""

    def __init__(self, random, axes):
        self.random, self.axes, self.feeds, self.inputs = random, axes, Feeds(), []

    def spec(self, ndim):
        dims = [[] for _ in range(ndim)]
        for axis in self.random.sample(self.axes, len(self.axes)):
            if ndim and self.random.random() < 0.75:
                self.random.choice(dims).append(axis)
        return dims

    def new(self, shape, below=None):
        spec = self.spec(len(shape)) if self.random.random() < 0.7 else None
        x = self.feeds.add(list(shape), spec, below=below)
        self.inputs += [] if below else [x]
        return x

    def size(self):
        return self.random.choice([1, 2, 3, 4, 4, 5, 6, 6, 7, 8])

    def flip(self):
        return self.random.random() < 0.5

    def axis(self, x):
        return self.random.randrange(-x.ndim, x.ndim)

    def broadcast(self, shape):
        tail = shape[self.random.randint(0, len(shape)) :]
        return [size if self.random.random() < 0.7 else 1 for size in tail]

    def op_mark(self, x):
        return sharding.constrain(x, self.spec(x.ndim))

    def op_unary(self, x):
        return self.random.choice([paddle.tanh, F.gelu, F.silu, paddle.sin, lambda x: x * 2 + 1])(x)

    def op_binary(self, x):
        function = self.random.choice(
            [paddle.add, paddle.subtract, paddle.multiply, paddle.maximum]
        )
        return function(*self.random.sample([x, self.new(self.broadcast(x.shape))], 2))

    def op_where(self, x):
        return paddle.where(self.new(x.shape) > 0, x, self.new(x.shape))

    def op_matmul(self, x):
        flip_x, flip_y = x.ndim > 1 and self.flip(), self.flip()
        inner = x.shape[-2 if flip_x else -1]
        if self.random.random() < 0.2:
            return paddle.matmul(x, self.new([inner]), flip_x)
        matrix = [inner, self.size()][:: -1 if flip_y else 1]
        # Paddle's gradient fails where two batches have different ranks.
        batch = [size if self.flip() else 1 for size in x.shape[:-2]] if self.flip() else []
        return paddle.matmul(x, self.new(batch + matrix), flip_x, flip_y)

    def op_linear(self, x):
        size = self.size()
        return F.linear(x, self.new([x.shape[-1], size]), self.new([size]))

    def op_variance(self, x):
        axis = self.axis(x)
        return x.var(axis, keepdim=self.flip()) if x.shape[axis] > 1 else x

    def op_gram(self, x):
        return paddle.matmul(x, x, transpose_y=x.ndim > 1)

    def op_sum_of_products(self, x):
        shape = [x.shape[-1], self.size()]
        terms = [x @ self.new(shape) for _ in range(2)]
        if self.flip():
            return terms[0] - terms[1]
        return paddle.add_n([*terms, self.new(terms[0].shape)])

    def op_reduce(self, x):
        functions = [paddle.sum, paddle.mean, paddle.max, paddle.min, paddle.amax, paddle.logsumexp]
        axes = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        return self.random.choice(functions)(x, axes if self.flip() else None, keepdim=self.flip())

    def op_any(self, x):
        found = self.random.choice([paddle.any, paddle.all])(x > 0, self.axis(x), keepdim=True)
        return x * found.astype(x.dtype)

    def op_reshape(self, x):
        left, shape = math.prod(x.shape), []
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in range(1, 13) if left % n == 0]))
            left //= shape[-1]
        return x.reshape([*shape, -1])

    def op_flatten(self, x):
        return x.flatten(self.random.randrange(x.ndim))

    def op_squeeze(self, x):
        return x.unsqueeze(self.axis(x)) if self.flip() else x.squeeze(self.axis(x))

    def op_transpose(self, x):
        return x.transpose(self.random.sample(range(x.ndim), x.ndim))

    def op_expand(self, x):
        return x.expand([self.size(), *(self.size() if n == 1 else n for n in x.shape)])

    def op_tile(self, x):
        return x.tile([self.random.randint(1, 2) for _ in range(self.random.randint(1, x.ndim))])

    def op_split(self, x):
        axis = self.axis(x)
        if x.shape[axis] % 2 == 0 and self.flip():
            return math.prod(paddle.split(x, 2, axis))
        return paddle.split(x, [1, -1], axis)[1] if x.shape[axis] > 1 else x.unbind(axis)[0]

    def op_join(self, x):
        return self.random.choice([paddle.concat, paddle.stack])(
            [x, self.new(x.shape)], self.axis(x)
        )

    def op_slice(self, x):
        cut = self.random.choice([0, slice(0, 2), slice(None, None, 2), slice(-1, None)])
        return x[(*[slice(None)] * self.random.randrange(x.ndim), cut)]

    def op_along_an_axis(self, x):
        return self.random.choice([F.softmax, F.log_softmax, paddle.cumsum])(x, self.axis(x))

    def op_norm(self, x):
        begin = self.random.randrange(x.ndim)
        scale, bias = (self.new([math.prod(x.shape[begin:])]) for _ in range(2))
        if begin and self.flip():
            return F.layer_norm(x, x.shape[begin:], scale, bias, epsilon=1e-3)
        if self.flip():
            return paddle_ext.layer_norm(x, scale, bias, 0.1, begin)
        return paddle_ext.rms_norm(x, scale if self.flip() else None, 0.1, begin - x.ndim)

    def op_embedding(self, x):
        table = x.reshape([x.shape[0], -1])
        ids = self.new([self.size(), self.size()], below=x.shape[0])
        return F.embedding(ids, table, padding_idx=self.random.choice([None, x.shape[0] - 1]))

    def op_select(self, x):
        axis = self.axis(x) % x.ndim
        if self.flip():
            return paddle.take_along_axis(x, self.new(x.shape, below=x.shape[axis]), axis)
        return paddle.index_select(x, self.new([self.size()], below=x.shape[axis]), axis)

    def op_cross_entropy(self, x):
        x = x.unsqueeze(0) if x.ndim == 1 else x
        labels = self.new(x.shape[:-1], below=x.shape[-1])
        ignored, reduction = self.random.choice([-100, 1]), self.random.choice(["mean", "none"])
        if self.flip() and x.ndim == 2:
            weight = self.feeds.add(x.shape[1:]).exp() if self.flip() else None
            return F.nll_loss(F.log_softmax(x), labels, weight, ignored, reduction)
        return F.cross_entropy(x, labels, ignore_index=ignored, reduction=reduction)

    def op_linear_cross_entropy(self, x):
        x = x.unsqueeze(0) if x.ndim == 1 else x
        classes, by_class = self.size(), self.flip()
        weight = self.new([x.shape[-1], classes][:: -1 if by_class else 1])
        bias = self.new([classes]) if self.flip() else None
        labels, smoothing = self.new(x.shape[:-1], below=classes), self.random.choice([0, 0.2])
        return paddle_ext.linear_cross_entropy(
            x, weight, labels, bias, by_class, 1, "none", smoothing
        )

    def op_einsum(self, x):
        own = "abcde"[: x.ndim]
        sizes = dict(zip(own, x.shape, strict=True), z=self.size())
        other = self.random.sample(list(sizes), self.random.randint(1, min(3, len(sizes))))
        out = self.random.sample(sorted({*own, *other}), self.random.randint(0, x.ndim))
        y = self.new([sizes[letter] for letter in other])
        return paddle.einsum(f"{own},{''.join(other)}->{''.join(out)}", x, y)

    def op_tensordot(self, x):
        axes = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        y = self.new(
            [*(x.shape[axis] for axis in axes), *[self.size()] * self.random.randint(0, 2)]
        )
        return paddle.tensordot(x, y, [axes, list(range(len(axes)))])

    def op_repeat(self, x):
        return paddle.repeat_interleave(x, 2, self.axis(x))

    def op_mask(self, x):
        if x.ndim > 1 and self.flip():
            return self.random.choice([paddle.tril, paddle.triu])(x, self.random.randint(-1, 1))
        return paddle.masked_fill(x.clip(-1, 1), self.new(self.broadcast(x.shape) or [1]) > 0, 2.0)

    def op_one_hot(self, x):
        return x * F.one_hot(x.argmax(-1), x.shape[-1]).astype(x.dtype)

    def op_gather(self, x):
        index = self.new([self.size(), 1], below=x.shape[0])
        return paddle.gather_nd(x, index) if self.flip() else paddle.gather(x, index.squeeze(1))

    def op_flip(self, x):
        return paddle.flip(x, self.axis(x)) if self.flip() else x.prod(self.axis(x))

    def op_without_a_rule(self, x):
        return paddle.roll(x, 1, self.axis(x))


OPS = sorted(name for name in vars(Builder) if name.startswith("op_"))


def check(random, sizes, names):
    with new_program() as (program, _):
        builder = Builder(random, list(sizes))
        x = builder.new([builder.size() for _ in range(random.randint(1, 3))])
        for name in names:
            if x.ndim > 4 or math.prod(x.shape) > 2000:
                break
            x = getattr(builder, name)(x if x.ndim else x.unsqueeze(0))
            x = builder.op_mark(x) if random.random() < 0.25 else x
        loss = (x * builder.new(x.shape)).sum()
        grads = [g for g in paddle.static.gradients([loss], builder.inputs) if g is not None]
        assert_same_as_unsharded(program, mesh_of(**sizes), [x, *grads], builder.feeds)

        # Our own backward builder gives what Paddle's does.
        ours = [g for g in backward.gradients(loss, builder.inputs) if g is not None]
        errors = [(a - b).abs().max() for a, b in zip(ours, grads, strict=True)]
        found = executor().run(program, feed=builder.feeds, fetch_list=errors)
        assert not any(error > 1e-9 for error in found)


def generated(count):
    def decorate(test):
        cases = given(
            st.randoms(use_true_random=True),
            st.sampled_from(MESHES),
            st.lists(st.sampled_from(OPS), min_size=2, max_size=6),
        )
        return settings(max_examples=count)(cases(test))

    return decorate


@generated(40)
def test_values_and_gradients_never_change(random, sizes, names):
    check(random, sizes, names)


@pytest.mark.slow
@generated(400)
def test_values_and_gradients_never_change_in_many_more_programs(random, sizes, names):
    check(random, sizes, names)
