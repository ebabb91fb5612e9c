"""A kernel's mistakes raise errors that name the op, the tensor and the cure."""

import numpy as np
import pytest

from paddle_ext.testing._session import Session

X = np.ones((2, 3))


def run(mode, op, *arrays):
    session, feed = Session(mode), {f"x{i}": array for i, array in enumerate(arrays)}
    with session.build():
        out = op(*(session.input(*item) for item in feed.items()))
    return session.fetch([out], feed)[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unallocated", r"has not allocated the output out; call dev_ctx.template Alloc<T>\(out\)"),
        ("early", "has not allocated the output out"),
        ("dtype", "output out the dtype float32, but the kernel allocates it as float64; change"),
        ("grown", r"out has the shape \[4096, 3\], but only .* must call Resize before Alloc"),
    ],
)
def test_misused_output(plugin, mode, fault, message):
    with pytest.raises(RuntimeError, match=f"twice: .*{message}"):
        run(mode, lambda x: plugin.twice(x, fault), X)


def test_empty_output_needs_no_allocation(plugin, mode):
    out = run(mode, lambda x: plugin.twice(x, "unallocated"), X[:0])
    assert (out.shape, out.dtype) == ((0, 3), X.dtype)


def test_input_that_the_kernel_reads_as_another_dtype(plugin, mode):
    message = "exp_times: y has dtype float32, but the kernel reads it as float64; cast it"
    with pytest.raises(TypeError, match=message):
        run(mode, plugin.exp_times, X, X.astype("f"))
