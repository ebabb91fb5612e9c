"""Old programs that hold the stock types which plugin/keys.yaml claims."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle import inference
from paddle.base import core
from support.modes import Session, assert_same, cpu_only, needs_paddle3

from paddle_ext._dispatch import stock_names
from paddle_ext._dispatch.schema import Stock

pytestmark = [
    cpu_only("the test ops have no GPU kernel"),
    needs_paddle3("not built for Paddle 2"),
    pytest.mark.usefixtures("plugin"),
]
X = np.float32([1, -2, 3])
Type = core.VarDesc.VarType


@pytest.fixture(params=["old_ir", "translated"])
def session(request):
    return Session(request.param)


def append(op_type, inputs, outputs, **attributes):
    block = paddle.static.default_main_program().global_block()
    block.append_op(type=op_type, inputs=inputs, outputs=outputs, attrs=attributes)


def variable(**options):
    return paddle.static.default_main_program().global_block().create_var(**options)


def translated(program, name):
    """From the program's bytes, as after a load."""
    result = paddle.pir.translate_to_pir(core.ProgramDesc(program.desc.serialize_to_string()))
    (op,) = (op for op in result.global_block().ops if op.name() == f"pd_op.probe_{name}")
    return result, op


def test_stock_op_has_shapes_values_and_a_gradient(session):
    with session.build():
        x, values, places = session.input("x", X, stop_gradient=False), variable(), variable()
        append("old_positives", {"X": x}, {"Values": values, "Places": places})
        assert (places.shape, places.dtype) == ((-1, 1), Type.INT64)
        (gradient,) = paddle.static.gradients([values.square()], [x])
    old = session.main
    assert_same(session.fetch([values, gradient], {"x": X}), [[1, 3], [2, 0, 6]])
    assert "old_positives" in [op.type for op in old.global_block().ops]


def test_attributes_have_paddles_names_and_forms(session, tmp_path):
    log = tmp_path / "log"
    with session.build():
        x = session.input("x", X)
        given = {"FilePath": str(log), "ring_id": 7, "dtype": Type.INT64, "note": 2.5}
        append("old_log_first", {"X": x.square().square() + 1}, {}, **given)
        append("old_log_first", {"X": x}, {}, FilePath=str(log))
    session.fetch([], {"x": X})
    assert log.read_text() == "2 7 int64 2.5\n1 0 float32 0\n"


def test_output_that_is_an_input_gives_the_in_place_form(session):
    with session.build():
        xs = [session.input("x", X).square()]
        append("old_double_each", {"Xs": xs}, {"Outs": xs})
        translated(session.main, "double_each_")
        after = xs[0] + 1
    assert_same(session.fetch([after], {"x": X}), [[3, 9, 19]])


def test_op_without_a_kernel_translates_and_does_not_run(session):
    with session.build():
        out = variable()
        given = {"sizes": [2, 5], "dtype": Type.INT32, "flags": [True, False], "weights": [0.1]}
        append("old_receive", {}, {"Out": out}, **given)
    _program, op = translated(session.main, "receive")
    assert (op.result(0).shape, op.result(0).dtype.name) == ([2, 5], "INT32")
    stored = {"sizes": [2, 5], "dtype": "int32", "flags": [1, 0], "weights": ["0.1"]}
    assert stored.items() <= op.attrs().items()
    with pytest.raises(RuntimeError, match="receive: the op is declared for translation alone"):
        session.fetch([out])


def test_op_without_shape_rules_keeps_those_of_the_program(session):
    with session.build():
        ids, rows = [session.input("ids", np.int64([1]))], [variable(shape=[7, 2], dtype="float64")]
        append("old_pull_rows", {"Ids": ids}, {"Rows": rows}, width=2)
        append("old_push_rows", {"Ids": ids, "Rows@GRAD": rows}, {"Rows@GRAD": rows}, width=2)
    for name in ("pull_rows", "push_rows_"):
        _program, op = translated(session.main, name)
        (result,) = op.result(0).type().as_vec_type().as_list()
        assert (result.shape, result.dtype.name, op.attrs()["width"]) == ([7, 2], "FLOAT64", 2)
    with pytest.raises(RuntimeError, match="pull_rows: the op is declared for translation alone"):
        session.fetch(rows, {"ids": np.int64([1])})


def test_gradient_that_would_only_be_sent_is_refused(plugin):
    table, ids = paddle.to_tensor(X, stop_gradient=False), [paddle.to_tensor([1])]
    with pytest.raises(NotImplementedError, match="call push_rows yourself"):
        plugin.pull_rows(table, ids)
    session = Session("old_ir")
    with session.build():
        table, rows = (
            session.input("x", X, stop_gradient=False),
            variable(shape=[1], dtype="float32"),
        )
        append("old_pull_rows", {"Table": table, "Ids": [table]}, {"Rows": [rows]})
        with pytest.raises(NotImplementedError, match="call push_rows yourself"):
            paddle.static.gradients([rows], [table])


def test_slot_that_the_spec_lacks_is_refused():
    session = Session("old_ir")
    with session.build():
        append("old_receive", {}, {"Out": variable()}, sizes=[1])
        session.main.global_block().ops[-1].desc.set_input("ShapeTensor", ["sizes"])
    with pytest.raises(ValueError, match="old_receive has the slot ShapeTensor, which the spec"):
        translated(session.main, "receive")


def test_sparse_variable_is_refused():
    session = Session("old_ir")
    with session.build():
        table = variable(shape=[3], dtype="float32", type=Type.SELECTED_ROWS, persistable=True)
        inputs = {"Table": table, "Ids": [session.input("x", X)]}
        append("old_pull_rows", inputs, {"Rows": [variable(shape=[1], dtype="float32")]})
    with pytest.raises(TypeError, match=r"table has type .* only dense tensors are supported"):
        translated(session.main, "pull_rows")


def test_exported_old_program_keeps_the_stock_op(tmp_path):
    session, log, path = Session("old_ir"), tmp_path / "log", str(tmp_path / "model")
    with session.build():
        x, values = session.input("x", X), variable()
        one = paddle.nn.initializer.Constant(1)
        weighed = x * paddle.static.create_parameter([3], "float32", default_initializer=one)
        append("old_positives", {"X": weighed}, {"Values": values, "Places": variable()})
        append("old_log_first", {"X": x}, {}, FilePath=str(log))
    session.start()
    with session.running():
        paddle.static.save_inference_model(
            path, [x], [values], session.executor, program=session.main
        )
        program, _, fetches = paddle.static.load_inference_model(path, session.executor)
        assert_same(session.executor.run(program, {"x": X}, fetches), [[1, 3]])
    predictor = inference.create_predictor(inference.Config(f"{path}.pdmodel", f"{path}.pdiparams"))
    assert log.read_text() == "1 0 float32 0\n"
    with pytest.raises(NotImplementedError, match="no kernel"):  # it loads without Python
        predictor.run([paddle.to_tensor(X)])


def test_paddle_keeps_an_op_that_it_has_wherever_it_can_translate_it(plugin, monkeypatch):
    for table in ("_owners", "_if_untranslatable"):
        monkeypatch.setattr(stock_names, table, dict(getattr(stock_names, table)))
    schema = replace(plugin._double_each_op.schema, stock=Stock("meshgrid", ()))
    with pytest.warns(RuntimeWarning, match="this Paddle has the op meshgrid itself"):
        stock_names.claim(schema)

    session = Session("old_ir")
    with session.build():
        xs = [session.input("x", X).square()]
        append("meshgrid", {"X": xs}, {"Out": [variable()]})
    program = paddle.pir.translate_to_pir(session.main.desc)
    assert "pd_op.meshgrid" in [op.name() for op in program.global_block().ops]

    # PIR has no such op that works in place.
    op = session.main.global_block().ops[-1].desc
    op.remove_input("X")
    op.remove_output("Out")
    op.set_input("Xs", [xs[0].name])
    op.set_output("Outs", [xs[0].name])
    translated(session.main, "double_each_")


def test_two_ops_cannot_claim_one_name(plugin):
    schema = replace(plugin._only_gpu_op.schema, stock=Stock("old_receive", ()))
    with pytest.raises(ImportError, match="but probe_receive has it"):
        stock_names.claim(schema)
