"""`paddle-ext add`: the files of another op, from its signature."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..builder import hints
from ..builder.package import Package
from ..check.generated_names import camel
from ..check.library import load_library
from ..emit import generate
from ..spec import grammar, model
from ..spec.attribute_types import AttributeType
from ..spec.errors import Location, Problems
from ..spec.yaml_nodes import Scalar
from . import UsageError
from .files import writing


def add(package: Package, text: str, differentiable: bool) -> list[Path]:
    """Returns the new files. Of the others, only the generated hints change."""
    parsed = _parse(text)
    name, signature = parsed.name, parsed.signature
    if not signature.inputs:
        raise UsageError(f"{name} needs a Tensor among its arguments, whose dtype picks its kernel")
    stem, updated = name.removesuffix("_"), _updated(signature)
    _check_name(name, updated)
    rules = _placeholder_rules(signature, updated)
    is_shaped = len(rules) + len(updated) == len(signature.outputs)
    backward = (
        _backward(signature) if differentiable and signature.outputs and not updated else None
    )
    gradient_rules = {f"{tensor.name}_grad": f"like({tensor.name})" for tensor in signature.inputs}
    with writing() as writer:
        writer.render(
            package.ops / f"{stem}.yaml",
            "add/op.yaml",
            name=name,
            stem=stem,
            forward=str(signature),
            entry=_entry(signature, rules, None if is_shaped else f"{camel(stem)}Shapes"),
            updated=updated,
            backward=backward and _entry(backward, gradient_rules),
        )
        ops = {op.spec.name: op for op in load_library(package.specs()).ops}
        context = {
            "package": package,
            "stem": stem,
            "op": ops[name],
            "kernels": [ops[name], *([ops[f"{name}_grad"]] if backward else [])],
        }
        writer.render(package.ops / f"{stem}.cc", "add/kernels", file=f"{stem}.cc", **context)
        writer.render(_tests(package) / f"test_{stem}.py", "add/test.py", **context)
        _write_hints(package)
    return writer.written


def add_for_translation(package: Package, text: str) -> list[Path]:
    """Declares an op of Paddle's old IR, with no kernel. Returns the new files."""
    parsed = _parse(text)
    name, signature = parsed.name, parsed.signature
    stem, updated = name.removesuffix("_"), _updated(signature)
    _check_name(name, updated)
    with writing() as writer:
        path, entry = package.ops / f"{stem}.yaml", _entry(signature, {})
        writer.render(
            path, "add/translation.yaml", name=name, stem=stem, entry=entry, updated=updated
        )
        op = next(op for op in load_library(package.specs()).ops if op.spec.name == name)
        writer.render(
            _tests(package) / f"test_{stem}.py",
            "add/test_translation.py",
            package=package,
            stem=stem,
            op=op,
            examples={item.name: _example(item.type) for item in op.attributes},
        )
        _write_hints(package)
    return writer.written


def _example(type_: AttributeType) -> str:
    """A value, as a test gives it to `append_op`."""
    if type_.form == "DataType":
        return "paddle.base.core.VarDesc.VarType.FP32"
    return repr([type_.zero] if type_.is_list else type_.zero)


def _updated(signature: model.Signature) -> list[str]:
    inputs = {tensor.name for tensor in signature.inputs}
    return [output.name for output in signature.outputs if output.name in inputs]


def _write_hints(package: Package) -> None:
    stub = hints.from_specs(package.specs(), package.prefix)
    generate.write({package.stub.name: stub}, package.folder)


def _parse(text: str) -> model.Forward:
    text, problems = " ".join(text.split()), Problems()
    with problems.collecting():
        parsed = grammar.forward(Scalar(Location("signature", 1, 0, text), text), problems)
    problems.raise_if_any()
    return parsed


def _check_name(name: str, updated: list[str]) -> None:
    if not name.strip("_"):
        raise UsageError(f"'{name}' cannot name an op; start the name with a letter")
    if updated and not name.endswith("_"):
        raise UsageError(
            f"{name} updates {updated[0]} in place; name it {name}_, or rename the output"
        )
    if name.endswith("_") and not updated:
        raise UsageError(
            f"{name} is named as an in-place op; give an output the name of the input that it "
            "updates, or drop the underscore"
        )


def _tests(package: Package) -> Path:
    parent = package.folder.parent
    return (parent.parent if parent.name == "src" else parent) / "tests"


def _entry(
    signature: model.Signature, rules: dict[str, str], function: str | None = None
) -> dict[str, object]:
    args, _, output = str(signature).rpartition(" -> ")
    return {"args": args, "output": output, "rules": rules, "function": function}


def _placeholder_rules(signature: model.Signature, updated: list[str]) -> dict[str, str]:
    """No rule can shape a list, unless it is as long as a list of inputs."""
    single = next((tensor.name for tensor in signature.inputs if not tensor.is_list), None)
    lists = {f"{tensor.name}.size()": tensor.name for tensor in signature.inputs if tensor.is_list}
    rules = {}
    for output in signature.outputs:
        if output.name in updated:
            continue
        if not output.is_list:
            rules[output.name] = f"like({single})" if single else "float32[()]"
        elif source := lists.get(output.size or ""):
            rules[output.name] = f"like({source})"
    return rules


def _backward(forward: model.Signature) -> model.Signature:
    """It reads every input and the gradient of every output."""
    grads = (model.Input(t.where, f"{t.name}_grad", t.is_list) for t in forward.outputs)
    return model.Signature(
        (*forward.inputs, *grads),
        tuple(replace(attribute, default=None) for attribute in forward.attributes),
        tuple(
            model.Output(t.where, f"{t.name}_grad", t.is_list, f"{t.name}.size()" * t.is_list)
            for t in forward.inputs
        ),
    )
