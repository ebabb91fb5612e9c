"""Loads a user's package of ops."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

from paddle_ext import _custom_ops
from paddle_ext._dispatch import schemas
from paddle_ext._pir import requirements


def load_ops(package: str) -> None:
    """Register a package's ops with Paddle, and provide their functions as `<package>._ops`.

    The `__init__.py` that `paddle-ext new` writes calls this with its `__name__`. It compiles the
    ops first if their sources, Paddle or paddle_ext have changed. Ops that a source defines with
    `PD_BUILD_OP` are among them.
    """
    from paddle_ext_codegen.builder.package import custom_ops_of, ensure_package_built, find_package

    name, parent = f"{package}._ops", sys.modules.get(package)
    if parent is None or not hasattr(parent, "__path__"):
        raise ValueError(f"load_ops takes the name of an imported package, got {package!r}")
    found = find_package(Path(parent.__path__[0]))
    built = ensure_package_built(found)
    if (loaded := sys.modules.get(name)) is not None:
        if loaded.__file__ != str(built):
            raise ImportError(
                f"the ops of {package} have changed, but Paddle cannot unload the old ones. "
                "Start Python again."
            )
        return
    custom, known = custom_ops_of(built), set(schemas)
    _custom_ops.require_unused(custom, package)
    spec = importlib.util.spec_from_file_location(name, built)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ImportError as failure:
        if "already exists" not in str(failure):
            raise
        raise ImportError(
            f"cannot load {package}: {failure}. Rename the op, or give the package another prefix "
            f"than '{found.prefix}' in its CMakeLists.txt and in its kernels' namespace."
        ) from None
    _custom_ops.register(custom, built.with_name(f"lib{found.prefix}_ops.so"), module)
    # PIR adds an underscore to the name of a custom op that works in place.
    in_pir = (f"custom_op.{each}{suffix}" for each in custom for suffix in ("", "_"))
    requirements.note_provider(package, [*(schemas.keys() - known), *in_pir])
    vars(module)["__all__"] = [
        key
        for key, value in vars(module).items()
        if getattr(value, "__module__", None) == name and not key.startswith("_")
    ]
    sys.modules[name] = vars(parent)["_ops"] = module
