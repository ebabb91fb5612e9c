"""What recompute saves, by Paddle's allocator, and how it meets a budget."""

import dataclasses
import functools
import itertools
import re
import subprocess
import sys

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute as fleet_recompute
from support.transformers import (
    HEADS,
    WIDTH,
    Stack,
    Training,
    batch,
    peak_bytes,
    settled_bytes,
    slow,
)

import paddle_ext
from paddle_ext import _pir
from paddle_ext.passes import recompute_layers
from paddle_ext.passes.recompute import detect, memory, plan
from paddle_ext.passes.recompute.training_graph import TrainingGraph

SHAPE = (4, 64, WIDTH)
SIZES = {"feed_shapes": {"x": SHAPE}}


@pytest.fixture
def pir_mode():
    with paddle.pir_utils.IrGuard():
        yield


def with_auxiliary_loss(x):
    model = Stack(4, form="routed")
    return model(x) + paddle.add_n([block.gates.square().mean() for block in model.blocks])


@pytest.mark.usefixtures("pir_mode")
@pytest.mark.parametrize("policy", ["layer", slow("selective")])
@pytest.mark.parametrize(
    "loss_of",
    [lambda x: Stack(4, dropout=0.1)(x), lambda x: Stack(4, form="post")(x), with_auxiliary_loss],
)
def test_no_schedule_can_recompute_a_layer_before_the_later_ones_are_done(loss_of, policy):
    training = Training.of(loss_of, optimizer=paddle_ext.DistributedFusedLamb)
    old = {op.id() for op in training.main.global_block().ops}
    recompute_layers(training.main, policy)
    done, waits = {}, []  # the attention gradients that each op depends on
    for op in training.main.global_block().ops:
        sources = filter(None, map(_pir.producer, _pir.inputs(op)))
        done[op.id()] = set().union(*(done[source.id()] for source in sources))
        if op.name().startswith("pd_op.softmax") and op.result(0).ndim == 4:
            if op.name() == "pd_op.softmax_grad":
                done[op.id()].add(op.id())
            elif op.id() not in old:
                waits.append(len(done[op.id()]))
    assert waits == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("policy", "fuse", "share"),
    [("layer", True, 0.25), slow("layer", False, 0.2), slow("selective", False, 0.4)],
)
def test_the_forward_pass_leaves_as_much_less_as_predicted(policy, fuse, share):
    """Fused attention holds no scores to begin with."""

    def held(recompute):
        model = paddle_ext.to_static(Stack(2, dropout=0.1), recompute=recompute, fuse=fuse)
        x = paddle.to_tensor(batch(*SHAPE[:2]))
        before = settled_bytes()
        loss = model(x)
        after = settled_bytes()
        loss.backward()
        return after - before, model.forward.reports[-1].recompute

    (original, _), (remaining, report) = held(False), held(policy)
    predicted = sum(layer.saved_bytes for layer in report.layers)
    assert original - remaining == pytest.approx(predicted, rel=0.05)
    assert remaining < share * original


@pytest.mark.usefixtures("pir_mode")
@pytest.mark.parametrize("budget", [None, 1e12], ids=["every layer", "no layer"])
def test_every_run_peaks_as_predicted_with_a_dynamic_length(budget):
    x = batch(2, 256)
    training = Training.of(lambda x: Stack(3)(x))
    report = recompute_layers(training.main, budget=budget, feed_shapes={"x": x.shape})
    training.start()
    for _ in range(3):
        peak = peak_bytes(lambda: training.step(x), runs=1)
        assert peak == pytest.approx(report.peak_bytes, rel=0.05)


DEEP = """
import sys, paddle, paddle_ext
model = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(64, 4, 256), 24)
if sys.argv[1] != "eager":
    model = paddle_ext.to_static(model, recompute=sys.argv[1] == "recomputed")
model(paddle.randn([4, 128, 64])).square().mean().backward()
# getrusage would report the peak of the process that started this one.
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
def test_a_deep_models_first_step_peaks_lower_than_without_recompute():
    def peak(mode):
        return int(subprocess.check_output([sys.executable, "-c", DEEP, mode], timeout=300))

    assert peak("recomputed") < min(peak("eager"), peak("traced"))


@pytest.mark.slow  # and it needs a machine that is not overloaded
@pytest.mark.usefixtures("pir_mode")
@pytest.mark.parametrize(("policy", "share"), [("layer", 0.25), ("selective", 0.3)])
def test_the_peak_with_dynamic_sizes_and_our_optimizer(policy, share):
    x = batch(2, 512)
    training = Training.of(lambda x: Stack(12)(x), optimizer=paddle_ext.DistributedFusedLamb)
    training.start()
    original = peak_bytes(lambda: training.step(x), runs=3)
    report = recompute_layers(training.main, policy, feed_shapes={"x": x.shape})
    training.start()
    peak = peak_bytes(lambda: training.step(x))
    assert peak < share * original
    assert report.peak_bytes_before == pytest.approx(original, rel=0.15)
    assert report.peak_bytes == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
def test_the_peak_is_that_of_recompute_by_hand_and_as_predicted():
    x = paddle.to_tensor(batch(8, 256))
    eager, traced = Stack(12, dropout=0.1), paddle_ext.to_static(Stack(12, dropout=0.1))
    for block in eager.blocks:
        block.forward = functools.partial(fleet_recompute, block.forward)
    peak = peak_bytes(lambda: traced(x).backward(), runs=1)
    assert peak < 1.1 * peak_bytes(lambda: eager(x).backward(), runs=1)
    assert traced.forward.reports[-1].recompute.peak_bytes == pytest.approx(peak, rel=0.15)


@pytest.mark.usefixtures("pir_mode")
@pytest.mark.parametrize("form", ["routed", slow("pre"), slow("post"), slow("parallel, one norm")])
def test_freeing_at_once_spares_every_value_that_is_fetched(form):
    training = Training.of(
        lambda x: Stack(2, form=form, dropout=0.2 * ("parallel" not in form))(x), (-1, 5, WIDTH)
    )
    ops = [op for op in training.main.global_block().ops if op.name().endswith("_grad")]
    fetches = [training.fetches, [value for op in ops for value in _pir.outputs(op)]]

    def results():
        return [dataclasses.replace(training, fetches=f).start().step(batch()) for f in fetches]

    expected = results()
    recompute_layers(training.main)
    assert training.count("ext_copy_after") >= 2
    assert results() == expected


@pytest.mark.usefixtures("pir_mode")
def test_a_recomputed_program_passes_paddles_check_for_nan_and_inf(request):
    training = Training.of(lambda x: Stack(1)(x), (2, 5, WIDTH))
    ops = [op for op in training.main.global_block().ops if op.name() == "pd_op.gelu_grad"]
    training.fetches += [op.result(0) for op in ops]
    expected = training.start().step(batch())
    recompute_layers(training.main)
    training.start()
    request.addfinalizer(lambda: paddle.set_flags({"FLAGS_check_nan_inf": False}))
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    assert training.step(batch()) == expected


def test_freeing_at_once_keeps_the_gradients_of_a_traced_model():
    results = []
    for recompute in (False, True):
        paddle.seed(0)
        model = paddle_ext.to_static(Stack(2, dropout=0.2, qk_norm=True), recompute=recompute)
        model(x := paddle.to_tensor(batch(), stop_gradient=False)).backward()
        results.append([each.grad.numpy().tobytes() for each in (x, *model.parameters())])
    assert results[0] == results[1]


@pytest.mark.usefixtures("pir_mode")
def test_a_budget_takes_the_fewest_layers_or_says_what_is_possible():
    training = Training.of(lambda x: Stack(4)(x))
    before = str(training.main)
    with pytest.raises(ValueError, match="cannot be met") as refusal:
        recompute_layers(training.main, budget=1000, **SIZES)
    assert str(training.main) == before
    lowest = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])

    def chosen(budget):
        report = recompute_layers(training.main.clone(), budget=budget, **SIZES)
        assert report.peak_bytes <= budget
        return [layer.recomputed for layer in report.layers], report.peak_bytes

    nothing, peak = chosen(1e12)
    assert nothing == [False] * 4
    assert chosen(peak - 1)[0] == [True, False, False, False]
    assert chosen(lowest)[0] == [True, True, True, False]


@pytest.mark.usefixtures("pir_mode")
def test_a_budget_is_met_at_the_least_cost_of_all_subsets():
    def loss_of(x):
        for inner in (512, 16, 256, 16, 64):
            x = nn.TransformerEncoderLayer(WIDTH, HEADS, inner, dropout=0)(x)
        return x.sin().mean()

    training = Training.of(loss_of, SHAPE)
    graph = TrainingGraph(training.main)
    plans = plan.make_plans(graph, detect.find_layers(graph), selective=False)
    subsets = [each for size in range(6) for each in itertools.combinations(plans, size)]
    outcomes = [(memory.simulate(graph, s).peak, sum(map(memory.cost, s))) for s in subsets]
    for budget in {peak for peak, _ in outcomes}:
        cheapest = min(cost for peak, cost in outcomes if peak <= budget)
        assert sum(map(memory.cost, memory.within_budget(graph, plans, budget))) == cheapest
