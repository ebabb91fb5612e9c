"""Builds marked programs, and runs a plan with all of its ranks in one process."""

import runpy
from contextlib import contextmanager

import numpy as np
import paddle
from paddle.distributed import ProcessMesh

from paddle_ext import _pir, sharding
from paddle_ext._pir import facts
from paddle_ext.sharding.emit import program as emit
from support import ROOT

gpt = runpy.run_path(str(ROOT / "examples" / "gpt.py"))


def mesh_of(**sizes):
    ranks = np.arange(np.prod(list(sizes.values()))).reshape(list(sizes.values()))
    return ProcessMesh(ranks, dim_names=list(sizes))


@contextmanager
def new_program():
    """Yields the main and the startup program, with a scope and names of their own."""
    with paddle.pir_utils.IrGuard(), paddle.utils.unique_name.guard():
        programs = paddle.static.Program(), paddle.static.Program()
        with (
            paddle.static.program_guard(*programs),
            paddle.static.scope_guard(paddle.static.Scope()),
        ):
            yield programs


def executor():
    return paddle.static.Executor()


class Feeds(dict):
    """Declares feeds, and keeps a random value for each."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def add(self, shape, spec=None, dtype="float64", below=None, declared=None):
        name = f"x{len(self)}"
        values = self.random.integers(0, below, shape) if below else self.random.normal(size=shape)
        self[name] = np.asarray(values, "int64" if below else dtype)
        x = paddle.static.data(name, declared or shape, self[name].dtype)
        x.stop_gradient = bool(below)
        return x if spec is None else sharding.constrain(x, spec)


def gpt_loss(layers=2, batch=4, vocabulary=11, context=6, width=8, heads=2, mark=None):
    """Returns the model and its loss. Only the batch and, by `mark`, the weights are marked."""
    tokens, labels = (
        sharding.constrain(paddle.static.data(name, [batch, context], "int64"), ("dp", None))
        for name in ("tokens", "labels")
    )
    model = gpt["GPT"](vocabulary, context, width, heads, layers)
    (mark or gpt["mark_for_tensor_parallelism"])(model)
    return model, paddle.nn.functional.cross_entropy(model(tokens), labels)


def gpt_batch(seed, batch=4, vocabulary=11, context=6):
    tokens, labels = np.random.default_rng(seed).integers(0, vocabulary, (2, batch, context))
    return {"tokens": tokens, "labels": labels}


def assert_same_as_unsharded(program, mesh, fetches, feed, tolerance=1e-9):
    plan = sharding.partition(program, mesh, fetches)
    expected = executor().run(program, feed=feed, fetch_list=fetches)
    for actual, wanted in zip(simulate(plan, feed), expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(
            actual, wanted, rtol=tolerance, atol=tolerance, err_msg=plan.stage("lowering")
        )
    return plan


def assert_same_when_ranks_differentiate(program, mesh, loss, feed, tolerance=1e-9):
    """Only the forward pass is partitioned, as for a Layer. Gives the gradients of all feeds."""
    plan = sharding.partition(program, mesh, [loss])
    inputs = [t for t in plan._stages.graph.inputs if t.floating and not t.value.stop_gradient]
    copy = program.clone(mapping := paddle.pir.IrMapping())
    with paddle.static.program_guard(copy):
        feeds = {op.result(0).name: op.result(0) for op in copy.global_block().ops if _is_feed(op)}
        wanted = paddle.static.gradients([mapping.look_up(loss)], [feeds[t.name] for t in inputs])
    expected = executor().run(copy, feed=feed, fetch_list=wanted)
    found = simulate(plan, feed, differentiated=[tensor.name for tensor in inputs])
    for actual, each in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, each, rtol=tolerance, atol=tolerance, equal_nan=False)


def _is_feed(op):
    return _pir.kind(op) in ("data", "builtin.parameter")


def simulate(plan, feed, stand_ins=None, differentiated=()):
    """The whole fetches, or the first one's gradients for the feeds that are `differentiated`.

    `feed` has the parameters too. Replicas must agree bit for bit.

    The ranks' own programs are copied into one, with Paddle's ops in place of the collectives.
    `stand_ins` has a function for each kind of op that the CPU cannot run.
    """
    mesh, stages = plan._mesh, plan._stages
    groups, places = [], [mesh.place(rank) for rank in mesh.ranks]

    def program_of(rank):
        def group_id(axes):
            groups.append([mesh.ranks.index(r) for r in mesh.members(mesh.place(rank), axes)])
            return len(groups)

        return emit.RankProgram(stages.graph, stages.lowered, mesh, rank, group_id)

    ranks, cuts = (
        list(map(program_of, mesh.ranks)),
        {t.name: s for t, s in stages.shardings.items()},
    )
    merged, fed, values, leaves = paddle.static.Program(), {}, {}, []

    def until_collectives(index):
        for op in ranks[index].program.global_block().ops:
            if facts.communicates(op):
                yield op
            elif _is_feed(op):
                source = op.result(0)
                whole = np.int32([7]) if source.name == emit.SEED else feed[source.name]
                box = mesh.box(whole.shape, cuts.get(source.name, [()]), places[index])
                name = f"{source.name}@{index}"
                fed[name] = np.array(whole[box])
                values[_pir.key(source)] = paddle.static.data(name, source.shape, source.dtype)
                if source.name in differentiated:
                    values[_pir.key(source)].stop_gradient = False
                    leaves.append((source.name, box, values[_pir.key(source)]))
            elif stand_in := (stand_ins or {}).get(_pir.kind(op)):
                operands = zip(op.get_input_names(), op.operands_source(), strict=True)
                found = stand_in({n: values.get(_pir.key(v)) for n, v in operands}, op.attrs())
                for name, result in zip(op.get_output_names(), op.results(), strict=True):
                    if result.initialized() and name in found:
                        assert found[name].shape == result.shape, name
                        values[_pir.key(result)] = found[name]
            else:
                _pir.clone([op], values)

    with paddle.static.program_guard(merged):
        for calls in zip(*map(until_collectives, range(len(ranks))), strict=True):
            inputs = [values[_pir.key(op.operand_source(0))] for op in calls]
            for index, op in enumerate(calls):
                members = groups[op.int_attr("group_id") - 1]
                result = _collective(op, [inputs[i] for i in members], members.index(index))
                values[_pir.key(op.result(0))] = result
    fetches = [values[_pir.key(value)] for rank in ranks for value in rank.fetches]
    if differentiated:
        with paddle.static.program_guard(merged):
            mean = paddle.stack(fetches).mean()
            fetches = paddle.static.gradients([mean], [leaf for *_, leaf in leaves])
    with ranks[0].explaining_errors():
        results = executor().run(merged, feed=fed, fetch_list=fetches)
    if differentiated:
        totals = {name: np.zeros_like(feed[name]) for name in differentiated}
        for (name, box, _), gradient in zip(leaves, results, strict=True):
            totals[name][box] += gradient
        return list(totals.values())
    count = len(stages.lowered.fetches)
    return [
        _joined(results[i::count], piece.sharding, mesh, places)
        for i, piece in enumerate(stages.lowered.fetches)
    ]


def _collective(op, inputs, position):
    kind, attrs = _pir.kind(op), op.attrs()
    assert len({tuple(x.shape) for x in inputs}) == 1
    assert attrs["nranks"] == len(inputs) > 1
    if kind == "ext_all_gather":
        return paddle.concat(inputs, attrs["axis"])
    if kind == "ext_all_to_all":
        parts = [paddle.split(x, len(inputs), attrs["split_axis"])[position] for x in inputs]
        return paddle.concat(parts, attrs["concat_axis"])
    combine = {"sum": paddle.add, "max": paddle.maximum, "min": paddle.minimum}[attrs["reduction"]]
    total = inputs[0]
    for x in inputs[1:]:
        total = combine(total, x)
    if kind == "ext_all_reduced":
        return total
    return paddle.split(total, len(inputs), attrs["axis"])[position]


def _joined(pieces, cuts, mesh, places):
    found = {}
    for piece, place in zip(pieces, places, strict=True):
        position = tuple(mesh.index(place, axes) for axes in cuts)
        np.testing.assert_array_equal(found.setdefault(position, piece), piece, "replicas differ")

    def nested(position):
        if len(position) == len(cuts):
            return found[position]
        return [nested((*position, i)) for i in range(mesh.count(cuts[len(position)]))]

    return np.block(nested(())) if any(cuts) else pieces[0]
