"""The registry of what we change in Paddle is whole, and so is its page."""

import subprocess
import sys

import paddle
import pytest
from support.modes import needs_paddle3

from paddle_ext._paddle import patches

# Prints each function of Paddle's modules and classes that using the package has changed.
COMPARE = """
import inspect, sys
import paddle, paddle.incubate, paddle.jit.sot

def functions():
    modules = [m for name, m in sys.modules.items() if name.partition(".")[0] == "paddle"]
    classes = [c for m in modules for c in vars(m).values() if inspect.isclass(c)]
    owners = modules + [c for c in classes if "paddle." in repr(c)]
    return {
        (owner, name): value
        for owner in owners
        for name, value in vars(owner).items()
        if inspect.isroutine(value) and name != "__new__"
    }

def train(to_static):
    model = paddle.nn.Sequential(*(paddle.nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)))
    model = to_static(model)
    for length in (3, 4):
        model(paddle.randn([2, length, 8])).sum().backward()

train(lambda model: paddle.jit.to_static(model, full_graph=True))  # Paddle patches itself too
before = functions()
import paddle_ext
train(paddle_ext.to_static)
for (owner, name), value in before.items():
    if vars(owner).get(name) is not value:
        print(f"changed {owner.__name__.rpartition('.')[2]}.{name}")
"""


@needs_paddle3("to_static")
def test_nothing_changes_that_is_not_listed_or_after_its_time():
    output = subprocess.check_output([sys.executable, "-c", COMPARE], text=True, timeout=200)
    changed = {line.split()[1] for line in output.splitlines() if line.startswith("changed ")}
    lasting = [patch for patch in patches.PATCHES if not patch.when.startswith("While")]
    assert {"OpDesc.infer_shape", "ValuePreservePass.attach_preserved_name"} <= changed
    assert changed <= {target for patch in lasting for target in patch.targets.split()}


def test_an_unlisted_function_cannot_be_replaced():
    stock = paddle.nn.Linear.forward
    with pytest.raises(LookupError, match="forward must be listed"):
        patches.replace(paddle.nn.Linear, "forward", None)
    assert paddle.nn.Linear.forward is stock
