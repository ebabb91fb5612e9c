"""The sharding rule that follows from a formula, against the program on one device."""

import paddle
import pytest
from support.partitioned import Feeds, assert_same_as_unsharded, mesh_of, new_program

from paddle_ext.sharding.emit.program import RankProgram

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")

ROWS, COLUMNS, BOTH = ("a", None), (None, "b"), ("a", "b")


@pytest.mark.parametrize(
    ("name", "inputs", "local"),
    [
        ("residual", [((5, 7), BOTH), ((5, 7), None)], [3, 4]),
        ("residual", [((5, 7), BOTH), ((7,), None)], [3, 4]),
        ("residual", [((5, 7), BOTH), ((5, 1), None)], [3, 4]),
        ("residual", [((2, 2), BOTH), ((), None)], [1, 1]),
        ("unit_length", [((5, 6), BOTH), ((6,), ("b",))], [3, 6]),
        ("unit_length", [((4, 3, 6), ("a", "b", None)), ((4, 1, 6), None)], [2, 2, 6]),
        ("packed_swiglu", [((4, 8), ROWS)], [2, 8]),
        ("packed_swiglu", [((1, 8), COLUMNS)], [1, 8]),
        ("awkward", [((5, 6), BOTH), ((6,), None)], [3, 6]),
    ],
)
def test_values_and_gradients(plugin, name, inputs, local):
    with new_program() as (program, _):
        feeds = Feeds()
        values = [feeds.add(shape, spec) for shape, spec in inputs]
        feeds["x0"] = abs(feeds["x0"])
        results = paddle.utils.flatten(getattr(plugin, name)(*values))
        gradients = paddle.static.gradients(sum(each.sin().sum() for each in results), values)
        plan = assert_same_as_unsharded(program, mesh_of(a=2, b=2), [*results, *gradients], feeds)
        stages = plan._stages
        first = RankProgram(stages.graph, stages.lowered, plan._mesh, 0, lambda _: 1)
    for kind in (f"pd_op.probe_{name}", f"pd_op.probe_{name}_grad"):
        (op,) = (op for op in first.program.global_block().ops if op.name() == kind)
        assert op.operand_source(0).shape == local
