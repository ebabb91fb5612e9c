"""Commands and folders that do not outlive this process, however it ends.

Python runs no `finally` after SIGTERM or SIGKILL, and an import must not set signal handlers. So a
shell does the cleaning up. It waits on a pipe from this process, which closes if this process dies.
"""

from __future__ import annotations

import shutil
import subprocess
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO

# A shell holds the pipes of the enclosing blocks' shells open, so that the innermost goes first.
_enclosing_pipes: ContextVar[tuple[int, ...]] = ContextVar("enclosing_pipes", default=())


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Beside `target`, because only a rename within one file system is atomic."""
    folder = target.with_name(f".partial-{target.name}-{uuid.uuid4().hex[:8]}")
    with _afterwards('command -p rm -rf -- "$1"', folder):
        folder.mkdir(parents=True)
        yield folder


def remove_scratch_folders(target: Path) -> None:
    """What a power cut left. The caller makes sure that nobody is building `target`."""
    for folder in target.parent.glob(f".partial-{target.name}-*"):
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[str]]:
    """The caller reads the command's output to its end."""
    # On SIGTERM, Ninja stops its compilers and removes their half-written files. Its output ends
    # when it is done.
    stop = '[ "$finished" ] || { kill -TERM "-$1"; command -p cat <&1 >/dev/null; }'
    with (
        subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process,
        _afterwards(stop, process.pid, process.stdout),
    ):
        yield process
        process.wait()


@contextmanager
def _afterwards(script: str, argument: object, file: IO[str] | None = None) -> Iterator[None]:
    """The script has `file` as descriptor 1, and `$finished` if the block ran to its end."""
    enclosing = _enclosing_pipes.get()
    shell = subprocess.Popen(
        ["/bin/sh", "-c", f"read finished; {script}", "sh", str(argument)],
        stdin=subprocess.PIPE,
        stdout=file or subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=enclosing,
        start_new_session=True,  # out of reach of a signal to our process group
    )
    assert shell.stdin is not None
    finished = b""
    try:
        _enclosing_pipes.set((*enclosing, shell.stdin.fileno()))
        yield
        finished = b"yes"
    finally:
        _enclosing_pipes.set(enclosing)
        shell.communicate(finished + b"\n")
