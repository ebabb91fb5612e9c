"""Runs the Python blocks of a page, and compares what they print with what it shows."""

import contextlib
import doctest
import io
import os
from pathlib import Path

import paddle

from support.manual import examples, name_of


def run_page(page, folder, *, rank=0):
    """Runs the examples in order in `folder`. The page shows what the first rank prints."""
    namespace = {"__name__": "__main__"}
    with _as_in_a_new_process(folder):
        for block, shown in examples(page):
            # to_static reads the source from a file. Its lines have the page's numbers.
            script = folder / f"{name_of(page)}-{block.line}-{rank}.py"
            script.write_text("\n" * (block.line - 1) + block.text, "utf-8")
            printed = _execute(script, namespace, shown or "")
            if shown is not None and rank == 0:
                assert_shows(shown, printed, f"{name_of(page)}:{block.line}")


def assert_shows(shown, printed, where):
    """`...` stands for any text."""
    matches = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
    assert matches, f"{where} prints\n{printed}\nbut the page shows\n{shown}"


def _execute(script, namespace, shown):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(script.read_text("utf-8"), script, "exec", dont_inherit=True), namespace)
        except Exception as error:
            if not shown.startswith(f"{type(error).__name__}: "):
                raise
            print(f"{type(error).__name__}: {error}")
    return printed.getvalue()


@contextlib.contextmanager
def _as_in_a_new_process(folder):
    """In dygraph, with empty default programs, and with parameters numbered from 0."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        stack.callback(paddle.disable_static)
        stack.enter_context(paddle.utils.unique_name.guard())
        stack.enter_context(paddle.static.scope_guard(paddle.static.Scope()))
        programs = paddle.static.Program(), paddle.static.Program()
        stack.enter_context(paddle.static.program_guard(*programs))
        yield
