"""The view of a block that recompute and the partitioner share."""

import paddle
import pytest
from support.modes import Session
from support.partitioned import new_program

from paddle_ext import _dispatch, _pir
from paddle_ext._pir import facts, lists
from paddle_ext._pir.dataflow import Graph


@pytest.fixture
def x():
    with new_program():
        x = paddle.static.data("x", [-1, 4])
        x.stop_gradient = False
        yield x


def graph_of(value):
    return Graph(value.block.ops)


def only(graph, kind):
    (node,) = (node for node in graph.nodes if node.kind == kind)
    return node


def test_an_op_reads_and_makes_the_tensors_in_its_lists(x):
    left, right = paddle.split(x, 2, 1)
    graph = graph_of(paddle.concat([right, left]))
    halves = only(graph, "split_with_num").results
    assert halves == [graph.find(left), graph.find(right)]
    assert [(t.shape, t.dtype, t.indirect) for t in halves] == [((-1, 2), "float32", False)] * 2
    assert only(graph, "concat").inputs[0].tensors == halves[::-1]
    assert [node.position for node in graph.nodes] == list(range(len(x.block.ops)))
    assert not only(graph, lists.PACK).operands
    assert not only(graph, lists.SPLIT).results


@pytest.mark.parametrize("way", ["taken out twice", "read as a whole"])
def test_an_item_that_is_reached_in_another_way_is_indirect(x, way):
    left, _ = paddle.split(x, 2, 1)
    whole = left.get_defining_op().operand_source(0)
    if way == "taken out twice":
        lists.unpack(whole)
    else:
        paddle.concat([x, x]).get_defining_op().operand(0).set_source(whole)
    assert graph_of(x).find(left).indirect


def test_a_translated_list_may_lack_items():
    session = Session("old_ir")
    with session.build():
        a, b = (paddle.static.data(name, [2]) for name in "ab")
        b.stop_gradient = False
        paddle.static.gradients([paddle.concat([a, b])], [b])
    program = paddle.pir.translate_to_pir(session.main.desc)
    results = only(Graph(program.global_block().ops), "concat_grad").results
    assert [tensor.shape for tensor in results] == [(), (2,)]


def test_an_op_with_blocks_reads_what_they_read(x):
    y = x.sin()
    graph = graph_of(paddle.static.nn.cond(x.sum() > 0, y.cos, y.tanh))
    assert graph.find(y) in only(graph, "if").reads


def test_a_shape_is_not_a_read_of_the_elements(x):
    graph = graph_of(paddle.shape(x.sin()))
    assert (len(graph.nodes[-1].operands), graph.nodes[-1].reads) == (1, [])


def test_later_ops_read_the_result_of_a_write_once_writes_are_followed(x):
    y = x.sin()
    y.cos()
    paddle.assign(x, output=y)
    graph = graph_of(y.tanh())
    (first,), (second,) = only(graph, "sin").results, only(graph, "assign_out_").results
    assert second.memory is first
    graph.follow_writes()
    assert (only(graph, "cos").operands, only(graph, "tanh").operands) == ([first], [second])
    assert (first.overwritten, second.storage) == (True, first)


def test_the_spec_and_not_the_name_says_whether_an_op_of_ours_is_a_gradient(x, monkeypatch):
    (gradient,) = paddle.static.gradients([x.tanh()], [x])
    op, forward = gradient.get_defining_op(), _dispatch.schemas["pd_op.ext_rms_norm"]
    assert facts.is_gradient(op)
    monkeypatch.setitem(_dispatch.schemas, op.name(), forward)
    assert not _pir.has_backward(x.block.program)
    assert forward.backward.op.pir_name in _dispatch.gradients
    assert forward.pir_name not in _dispatch.gradients
