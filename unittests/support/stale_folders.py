"""Imitates a client of NFS, which sees no new name in a folder until it opens that folder."""

import errno
import io
import os
from pathlib import Path


def cached_absence(monkeypatch, root):
    """For all that other processes make below `root`."""
    visible, listdir = set(), os.listdir

    def below_root(path):
        path = Path(os.fsdecode(path)).absolute() if not isinstance(path, int) else root
        return [step for step in (path, *path.parents) if root in step.parents]

    def look_up(steps):
        if hidden := [step for step in steps if step not in visible]:
            raise FileNotFoundError(errno.ENOENT, "cached as absent", str(hidden[-1]))

    def wrap(module, name, *, creates=lambda *_, **__: False, lists=False):
        stock = getattr(module, name)

        def call(path, *args, **kwargs):
            steps = below_root(path)
            creating = creates(*args, **kwargs)
            look_up(steps[1:] if creating else steps)
            result = stock(path, *args, **kwargs)
            visible.update(steps)
            if lists and not isinstance(path, int):
                visible.update(Path(path).absolute() / entry for entry in listdir(path))
            return result

        monkeypatch.setattr(module, name, call)

    wrap(os, "stat")
    wrap(os, "mkdir", creates=lambda *_, **__: True)
    wrap(os, "open", creates=lambda flags, *_, **__: flags & os.O_CREAT)
    wrap(io, "open", creates=lambda mode="r", *_, **__: "r" not in mode)
    wrap(os, "scandir", lists=True)
    wrap(os, "listdir", lists=True)
