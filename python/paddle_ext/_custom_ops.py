"""The ops that a package defines with PD_BUILD_OP. They stay Paddle's own custom ops."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle.base.framework import OpProtoHolder

from paddle_ext._custom_derivatives import limited
from paddle_ext._to_static import as_op


def require_unused(names: Sequence[str], package: str) -> None:
    """Before the library is opened, which ends the process if one is another custom op's name."""
    for name in names:
        if name in OpProtoHolder.instance().op_proto_map:
            raise ImportError(
                f"cannot load {package}: it has PD_BUILD_OP({name}), but Paddle already has an op "
                "of that name. Such an op gets no prefix, so rename it."
            )


def register(names: Sequence[str], library: Path, module: ModuleType) -> None:
    """Adds to `module` the functions that `paddle.utils.cpp_extension.load` would return."""
    if not names:
        return
    from paddle.utils.cpp_extension import extension_utils

    if twice := [name for name in names if name in vars(module)]:
        raise ImportError(
            f"cannot load {module.__name__}: both a spec and PD_BUILD_OP define {twice[0]}. "
            "Remove or rename one of them."
        )
    extension_utils.load_op_meta_info_and_register_op(str(library))
    for name in names:
        namespace: dict[str, Any] = {"__name__": module.__name__}
        exec(extension_utils._custom_api_content(name), namespace)
        vars(module)[name] = as_op(limited(namespace[name], name))
