"""Makes `to_static` take its CINN path, as it does by default on a GPU, but for generating code.

So Paddle decomposes ops, runs its own recompute, deletes asserts and infers symbolic shapes.
"""

import contextlib
from unittest import mock

import paddle
from paddle.base import framework
from paddle.jit.dy2static import utils


@contextlib.contextmanager
def imitated():
    """Yields a list of the kinds of op in each program that CINN would have compiled."""
    pir, stock_guard, compiled = paddle.base.libpaddle.pir, framework.flag_guard, []

    def flag_guard(name, value):
        if name == "FLAGS_use_cinn":  # which a CPU wheel lacks
            return mock.patch.object(framework, "in_cinn_mode", return_value=value)
        return stock_guard(name, value)

    def compile_program(program):
        passes = paddle.pir.PassManager()
        pir.infer_symbolic_shape_pass(passes, program)
        passes.run(program)
        compiled.append([op.name().removeprefix("pd_op.") for op in program.global_block().ops])

    absent = ("bind_symbolic_constraints", "reduce_as_sum_pass", "get_shape_constraint_ir_analysis")
    with (
        contextlib.ExitStack() as stack,
        mock.patch.object(utils, "cinn_is_available", return_value=True),
        mock.patch.object(framework, "flag_guard", flag_guard),
        mock.patch.multiple(
            pir,
            create=True,
            apply_cinn_pass=compile_program,
            **{name: lambda *_: mock.Mock() for name in absent},
        ),
    ):
        # Paddle's recompute leaves it in a program that is then freed, which crashes later tests.
        stack.callback(pir.set_insertion_point, pir.get_current_insertion_point())
        yield compiled
