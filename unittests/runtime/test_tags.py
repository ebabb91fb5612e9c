"""What `pure` allows, and what an op without it is spared."""

import numpy as np
import paddle
import pytest
from support import programs
from support.modes import Session, cpu_only, needs_paddle3
from support.transformers import Stack, Training

from paddle_ext import sharding
from paddle_ext.passes import recompute_layers
from paddle_ext.testing import check_op
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.spec.errors import SpecError

pytestmark = [cpu_only("the test ops have no GPU kernel"), pytest.mark.filterwarnings("ignore")]
X = programs.X


@needs_paddle3("about PIR's passes")
@pytest.mark.usefixtures("plugin")
def test_untagged_op_is_neither_merged_nor_folded(tmp_path):
    body = [
        "first = ops.noisy(state, True)",
        "second = ops.noisy_untagged(first)",
        "twice = ops.noisy_untagged(second) - ops.noisy_untagged(second)",
        "return self.weight * 3, twice.abs() + x",
    ]
    assert programs.differences(body, tmp_path, programs.WAYS) == {}


@needs_paddle3("about PIR's passes")
@pytest.mark.parametrize(("name", "merged"), [("noisy_called_pure", True), ("noisy", False)])
def test_only_a_pure_op_is_merged(plugin, name, merged):
    op = getattr(plugin, name)

    def function(x):
        return op(x) - op(x)

    difference = paddle.jit.to_static(function, full_graph=True)(paddle.ones([1]))
    assert (difference.item() == 0) == merged


def draws_out_of_order(plugin, session, value):
    """An executor that follows only the edges reaches the last one first."""
    with session.build():
        x, draws = session.input("x", value), []
        for index in range(4):
            late = x
            for _ in range(10 * (4 - index)):
                late = paddle.nn.functional.relu(late)
            draws.append(plugin.noisy(late, restart=index == 0))
    return draws


def test_random_ops_draw_in_program_order(plugin, mode):
    session, value = Session(mode), np.zeros((64, 64), "f")
    draws = draws_out_of_order(plugin, session, value)
    for _ in range(3):
        assert [draw[0, 0] for draw in session.fetch(draws, {"x": value})] == [0, 37, 74, 10]


def test_a_loaded_program_keeps_that_order(plugin, tmp_path):
    session, value = Session("pir"), np.zeros((64, 64), "f")
    draws_out_of_order(plugin, session, value)
    with session.running():
        paddle.save(session.main, path := str(tmp_path / "program.json"))
        loaded = paddle.load(path)
        draws = [op.result(0) for op in loaded.global_block().ops if "noisy" in op.name()]
        for _ in range(3):
            found = session.executor.run(loaded, {"x": value}, draws)
            assert [draw[0, 0] for draw in found] == [0, 37, 74, 10]


def test_check_op_reports_an_untrue_tag(plugin):
    with pytest.raises(AssertionError, match="noisy_called_pure is tagged pure, but gives other"):
        check_op(plugin.noisy_called_pure, lambda x: x, X)


def test_seed_means_random_and_a_gradient_inherits_only_purity(tmp_path):
    entry = """
- op : {0}
  args : (Tensor x, int {1})
  output : Tensor(out)
  infer_meta : {{outputs : {{out : like(x)}}}}
  kernel : {{func : {0}}}
  backward : {0}_grad
  {2}
- backward_op : {0}_grad
  forward : {0} (Tensor x, int {1}) -> Tensor(out)
  args : (Tensor out_grad, int {1})
  output : Tensor(x_grad)
  infer_meta : {{outputs : {{x_grad : like(out_grad)}}}}
  kernel : {{func : {0}_grad}}
"""
    spec = tmp_path / "ops.yaml"
    spec.write_text(entry.format("a", "seed", "") + entry.format("b", "n", "tags : pure"))
    tags = {op.name: op.tag for op in load_library([spec]).ops}
    assert tags == {"a": "random", "a_grad": None, "b": "pure", "b_grad": "pure"}
    spec.write_text(entry.format("a", "seed", "tags : pure"))
    with pytest.raises(SpecError, match="has a 'seed', which makes it random"):
        load_library([spec])


@needs_paddle3("about PIR's passes")
def test_recompute_runs_only_a_pure_op_again(plugin):
    def inside(x):
        noise = plugin.noisy_untagged(x.detach())
        return plugin.scaled_product(x, noise).sin()

    with paddle.pir_utils.IrGuard():
        training = Training.of(lambda x: Stack(1, inside=inside)(x))
        recompute_layers(training.main)
        assert training.count("probe_scaled_product") == 2
        assert training.count("probe_noisy_untagged") == 1


@needs_paddle3("about PIR's passes")
@pytest.mark.parametrize(("name", "shared"), [("noisy", True), ("noisy_untagged", False)])
def test_ranks_share_the_draw_of_a_random_op(plugin, name, shared):
    session, mesh = Session("pir"), paddle.distributed.ProcessMesh([0, 1], ["x"])
    with session.build():
        plan = sharding.partition(
            session.main, mesh, [getattr(plugin, name)(session.input("x", X))]
        )
    assert ("all ranks take one draw" in str(plan)) == shared
