"""What users can rely on, as plain data: each name, with the facts that calls depend on."""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import re

import paddle_ext
from paddle_ext import _dispatch
from paddle_ext_codegen import cli
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.emit import generate

MODULES = ["", ".collectives", ".passes", ".sharding", ".testing"]
# Public functions return these, though no `__all__` has them.
RETURNED = {
    "_ext_ops": ["DistributedFusedLambInitResult", "DistributedFusedLambResult"],
    "passes.fusions.report": ["FusionReport", "Fused", "Skipped"],
    "passes.recompute.report": ["RecomputeReport", "LayerReport"],
    "passes.tracing.report": ["Reports"],
}
_FOLLOWS_PADDLE = {"backend"}  # of to_static


def describe():
    api = {}
    for suffix in MODULES:
        module = importlib.import_module(f"paddle_ext{suffix}")
        for name in module.__all__:
            api |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    for suffix, names in RETURNED.items():
        module = importlib.import_module(f"paddle_ext.{suffix}")
        for name in names:
            api |= _describe(name, getattr(module, name))
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        api |= _describe_command(f"paddle-ext {command}", parser)
    for name, schema in _dispatch.schemas.items():
        if name.startswith("pd_op.ext_"):
            attributes = [f"{a.name}:{a.type}" for a in schema.attributes]
            api[name] = {"exactly": _stored_form(schema, attributes)}
    return api


def describe_spec(path):
    """What its author's C++ defines, what callers pass, and the slots that programs store."""
    library = load_library([path])
    files = generate.render(library, "kept")
    api = {}
    for name, parameters in re.findall(
        r"void (\w+)\((.*?)\)", files["ops.h"] + files["infer_meta.h"], re.S
    ):
        if not name.startswith("Infer"):  # which only generated code calls
            api[name] = {"exactly": " ".join(parameters.split())}
    for node in ast.parse(files["ops.py"]).body:
        if isinstance(node, ast.FunctionDef):
            for argument in (*node.args.args, *node.args.kwonlyargs):
                argument.annotation = None
            api[node.name] = {"exactly": ast.unparse(node.args)}
    for op in (*library.ops, *library.in_place_forms):
        attributes = [f"{a.stored_name}:{a.type.tag}" for a in op.attributes]
        api[f"kept_{op.name}"] = {"exactly": _stored_form(op, attributes)}
    return api


def broken(released, now):
    """How `now` would fail a user of `released`. Additions are free."""
    problems = []
    for name, facts in released.items():
        if name not in now:
            problems.append(f"{name} is gone")
            continue
        for kind, old in facts.items():
            new = now[name].get(kind)
            if new is None or not _KEEPS[kind](old, new):
                problems.append(f"{name} had {old}, and has {new}")
    return problems


def signature(function):
    """As it is written, such as ["x", "/", "axis=0", "*", "group=None"]."""
    parameters = [
        p.replace(
            annotation=p.empty, default=... if p.name in _FOLLOWS_PADDLE else _plain(p.default)
        )
        for p in inspect.signature(function).parameters.values()
    ]
    written = [str(p) for p in parameters]
    kinds = [p.kind for p in parameters]
    if (kind := inspect.Parameter.KEYWORD_ONLY) in kinds and kind.VAR_POSITIONAL not in kinds:
        written.insert(kinds.index(kind), "*")
    if count := kinds.count(inspect.Parameter.POSITIONAL_ONLY):
        written.insert(count, "/")
    return written


def _plain(value):
    return value.value if isinstance(value, enum.Enum) else value


def _describe(name, value):
    if inspect.isfunction(value):
        return {name: {"signature": signature(value)}}
    if isinstance(value, tuple):
        return {name: {"includes": list(value)}}
    if not inspect.isclass(value):
        return {name: {}}
    if issubclass(value, enum.Enum):
        return {name: {"includes": [f"{k}={v.value}" for k, v in value.__members__.items()]}}
    if issubclass(value, tuple):  # which users unpack
        return {name: {"exactly": list(value._fields)}}
    api = {name: {}}
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
        api[name] = {"includes": sorted({*fields, *(n for n in vars(value) if n[0] != "_")})}
    elif value is paddle_ext.DistributedFusedLamb:  # users create no other
        api[name] = {"signature": signature(value)}
    own = (
        n for base in value.__mro__ if base.__module__.startswith("paddle_ext") for n in vars(base)
    )
    for member in (n for n in own if n[0] != "_" and not dataclasses.is_dataclass(value)):
        api |= _describe(f"{name}.{member}", getattr(value, member))
    return api


def _describe_command(command, parser):
    api, arguments = {}, []
    for action in parser._actions:
        facts = f"nargs={action.nargs} default={action.default}"
        api |= {f"{command} {flag}": {"exactly": facts} for flag in action.option_strings}
        if not action.option_strings:
            arguments.append(facts)
    required = [a.option_strings[-1] for a in parser._actions if a.required and a.option_strings]
    del api[f"{command} -h"], api[f"{command} --help"]
    return {command: {"exactly": arguments, "at_most": required}, **api}


def _stored_form(op, attributes):
    """Saved programs hold operands by position in PIR, and by slot name in the old IR."""

    def slots(side):
        return " ".join(f"{s.legacy_name}{'[]' * s.is_list}{'?' * s.optional}" for s in side)

    return [slots(op.inputs), " ".join(attributes), slots(op.outputs)]


def _keeps_signature(old, new):
    """Each parameter keeps its place and its default, and a new one has a default."""

    def split(written):
        end = next((i for i, p in enumerate(written) if p[0] == "*"), len(written))
        return written[:end], written[end:]

    def serves(was, now):
        return now == was or ("=" not in was and now.startswith(f"{was}="))

    (old_places, old_rest), (new_places, _) = split(old), split(new)
    takes_any_number = any(p[0] == "*" and p[1:2].isidentifier() for p in old_rest)
    return (
        len(new_places) >= len(old_places)
        and not (takes_any_number and len(new_places) > len(old_places))
        and all(map(serves, old_places, new_places))
        and all(p == "*" or any(serves(p, other) for other in new) for p in old_rest)
        and all(p in old or "=" in p or p[0] == "*" for p in new)
    )


_KEEPS = {
    "signature": _keeps_signature,
    "exactly": lambda old, new: old == new,
    "includes": lambda old, new: set(old) <= set(new),
    "at_most": lambda old, new: set(old) >= set(new),
}
