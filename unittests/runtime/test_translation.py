"""translate_to_pir maps each old-IR op on to its PIR op."""

import paddle
import pytest
from support import reference
from support.modes import Run, Session, assert_close, randoms

import paddle_ext
from paddle_ext import _ext_ops

WEIGHTS = randoms(0, shapes=[(100,), (4, 10), (10,)])


def only(program, name):
    (op,) = (op for op in program.global_block().ops if op.name() == f"pd_op.ext_{name}_")
    return op


def outline(value):
    """An operand's or a result's type, or None."""
    if not value.initialized():
        return None
    if value.type().as_vec_type():
        return [(item.dtype.name, item.shape) for item in value.type().as_vec_type().as_list()]
    return value.dtype.name, value.shape


def sources(vector):
    """The names of the parameters in a list operand."""
    return [value.name for value in vector.get_defining_op().operands_source()]


@pytest.fixture
def run():
    return Run(
        "translated",
        WEIGHTS,
        clip=3.0,
        beta1=0.5,
        exclude_from_weight_decay_fn=lambda p: p.shape == (100,),
    )


PARAMS = [("FLOAT32", [100]), ("FLOAT32", [4, 10]), ("FLOAT32", [10])]
FLAT, POWS = ("FLOAT32", [224]), ("FLOAT32", [3])
TAIL = ("FLOAT32", [0])
LAYOUT = [("INT32", [4]), ("INT32", [4]), ("INT32", [1]), ("INT32", [8]), ("INT32", [3])]
STATE = [FLAT, FLAT, None, None, FLAT, FLAT, POWS, POWS, *LAYOUT]
SCALE, STEP, FLAG = ("FLOAT32", [1]), ("INT64", [1]), ("BOOL", [1])


def test_init_op(run):
    op = only(run.startup, "distributed_fused_lamb_init")
    assert [outline(value) for value in op.operands_source()] == [PARAMS, None]
    assert {
        v.get_defining_op().name() for v in op.operand_source(0).get_defining_op().operands_source()
    } == {"pd_op.full"}
    assert [outline(value) for value in op.results()] == [*STATE, PARAMS, PARAMS, None, SCALE, STEP]
    expected = {
        "beta1": 0.5,
        "apply_weight_decay": [0, 1, 1],
        "alignment": 128,
        "rank": 0,
        "nranks": 1,
    }
    assert expected.items() <= op.attrs().items()
    offsets = run.scope.find_var(run.optimizer._mode.handles["fused_param_offsets"])
    assert offsets.get_tensor().__array__().tolist() == [0, 64, 96, 224]


def test_update_op(run):
    op = only(run.main, "distributed_fused_lamb")
    counters = [SCALE, ("INT64", [2])]
    assert [outline(value) for value in op.operands_source()] == [
        *(PARAMS, PARAMS, TAIL, TAIL, *STATE[2:], ("FLOAT32", []), SCALE, STEP),
        *(None, None, None, None, None, *counters),
    ]
    assert sources(op.operand_source(0)) == [param.name for param in run.params]
    assert [outline(value) for value in op.results()] == [
        *(TAIL, None, FLAT, FLAT, POWS, POWS, PARAMS, PARAMS, FLAG, STEP),
        *(None, None, None, FLAG, None, *counters),
    ]
    expected = {"beta1": 0.5, "max_global_grad_norm": 3, "lr_ratios": [1, 1, 1], "ring_ids": []}
    assert expected.items() <= op.attrs().items()
    assert op.has_attr("ring_id")  # keeps it in order with other collectives

    model = reference.Lamb(WEIGHTS, decays=[0, 0.01, 0.01], clip=3, betas=(0.5, 0.999))
    for seed in (1, 2, 3):
        model.step(randoms(seed, shapes=[w.shape for w in WEIGHTS]))
    assert_close(run.train((1, 2, 3)).weights(), model.weights)


def test_tail_op():
    session, values = Session("translated"), randoms(0, shapes=[(5,)])[0].astype("f")
    with session.build():
        tail = _ext_ops.buffer_tail(session.input("x", values), 2)
    assert_close(session.fetch([tail], {"x": values}), [values[3:]])
    (op,) = (op for op in session.main.global_block().ops if op.name() == "pd_op.ext_buffer_tail")
    assert (outline(op.operand_source(0)), outline(op.result(0))) == (
        ("FLOAT32", [5]),
        ("FLOAT32", [2]),
    )
    assert op.attrs()["size"] == 2


def test_broadcast_op():
    """optimizer/on_ranks/ runs it, translated, with a process group."""
    session = Session("translated")
    with session.build():
        _ext_ops.broadcast_parameters_([paddle.ones([2])], ["frozen"], [], 7)
    session.start()
    op = only(session.main, "broadcast_parameters")
    assert outline(op.operand_source(0)) == outline(op.result(0)) == [("FLOAT32", [2])]
    assert {"roles": ["frozen"], "settings": [], "group_id": 7}.items() <= op.attrs().items()
    with pytest.raises(ValueError, match=r"process group (with id )?7"):
        session.fetch([])


def test_old_ir_slots_are_the_stock_ones(run):
    stock = paddle.base.framework.OpProtoHolder.instance().get_op_proto(
        "distributed_fused_lamb_init"
    )
    proto = paddle.base.framework.OpProtoHolder.instance().get_op_proto(
        "ext_distributed_fused_lamb_init"
    )
    assert [slot.name for slot in proto.inputs] == [slot.name for slot in stock.inputs]
    assert {slot.name for slot in proto.outputs} == {slot.name for slot in stock.outputs}
    update = run.old_main.global_block().ops[-1]
    assert {"FP32FusedParam", "LearningRate", "GlobalScale", "ParamOrder"} <= set(
        update.input_names
    )
    assert {"FP32FusedParamOut", "Beta1PowOut", "ParamOut", "FoundInf", "Step"} <= set(
        update.output_names
    )


def test_verifier_refuses_an_attribute_of_the_wrong_type():
    session = Session("translated")
    with session.build():
        paddle_ext.distributed_fused_lamb_init([paddle.ones([2])], None)
        session.main.global_block().ops[-1].desc._set_attr("beta1", "high")
    with pytest.raises(TypeError, match="the attribute beta1 must be a pir::FloatAttribute"):
        session.start()
