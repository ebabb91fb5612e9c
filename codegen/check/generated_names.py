"""What a spec's names become in C++ and in Python. clashes.py checks that they stay distinct."""

from __future__ import annotations

import keyword

from .resolved import Op, Slot

# C++'s keywords and common macros, and the names that generated functions use themselves.
_TAKEN = frozenset(
    """alignas alignof and asm auto bitand bitor bool break case catch char class compl
    const constexpr continue decltype default delete do double else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept
    not nullptr operator or private protected public register return short signed sizeof
    static struct switch template this throw true try typedef typeid typename union
    unsigned using virtual void volatile while xor and_eq not_eq or_eq xor_eq char16_t char32_t
    wchar_t const_cast dynamic_cast reinterpret_cast static_cast static_assert thread_local
    typeof errno linux unix NULL EOF NAN INFINITY int64_t uint32_t
    T Context dev_ctx meta meta_config phi paddle paddle_ext pir rules std""".split()  # noqa: SIM905
)
_PIR_OP_MEMBERS = frozenset(
    {"name", "operation", "attribute", "result", "operand_source", "attributes"}
    | {"attributes_name", "attributes_num", "Attr", "PirOp"}
)


def camel(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


def stem(op: Op) -> str:
    """What the names of the op's classes and functions are made from."""
    return camel(op.name) + "InPlace" * (op.out_of_place is not None)


def in_cpp(name: str) -> str:
    return f"{name}_" if name in _TAKEN else name


def output_name(slot: Slot, op: Op) -> str:
    shared = any(slot.name == other.name for other in op.inputs)
    return f"{slot.name}_out" if shared else in_cpp(slot.name)


def accessor(name: str) -> str:
    return f"{name}_" if name in _PIR_OP_MEMBERS else in_cpp(name)


def in_python(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def result_class(op: Op) -> str:
    """The named tuple of an op that has several results."""
    return f"{camel(op.name)}Result"
