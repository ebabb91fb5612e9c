"""Compares hand-written kernels with their specs, for what the compiler misses or says badly.

It reads C++ with regular expressions, so it says nothing about a function that a macro defines.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..check.generated_names import camel
from ..check.resolved import Library
from ..emit import cpp_code
from .environment import BuildError

_SUFFIXES = (".cc", ".cpp", ".cu", ".h", ".cuh")
_COMMENT_OR_TEXT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_DEFINITION = re.compile(r"\bvoid\s+(?:\w+::)*(\w+)\s*\(([^(){};]*)\)\s*\{")
_Parameters = list[tuple[str, str]]  # the type and the name of each


@dataclass(frozen=True)
class _Definition:
    where: str
    names: list[str]  # of the parameters; for one that has none, a word of its type or ""


@dataclass(frozen=True)
class _Declaration:
    op: str
    function: str
    parameters: _Parameters

    def __str__(self) -> str:
        listed = ",".join(f"\n      {type_} {name}".rstrip() for type_, name in self.parameters)
        is_kernel = self.parameters[0][1] == "dev_ctx"
        template = "  template <typename T, typename Context>\n" * is_kernel
        return f"{template}  void {self.function}({listed})"


class KernelSource:
    def __init__(self, library: Library, files: Mapping[Path, bytes], prefix: str) -> None:
        self._namespace = f"{prefix}_ops"
        self._declared: dict[str, list[_Declaration]] = {}
        for declaration in _declarations(library):
            self._declared.setdefault(declaration.function, []).append(declaration)
        self._texts = {
            path: _code_of(data) for path, data in files.items() if path.suffix in _SUFFIXES
        }
        self._defined: dict[str, list[_Definition]] = {}
        for path, text in self._texts.items():
            for found in _DEFINITION.finditer(text):
                if not re.search("Tensor|Context", found[2]):  # a loop with its kernel's name
                    continue
                line = text.count("\n", 0, found.start()) + 1
                definition = _Definition(f"{path}:{line}", _names_in(found[2]))
                self._defined.setdefault(found[1], []).append(definition)

    def check_order(self) -> None:
        """Two parameters of one type that have changed places compile, and compute nonsense."""
        for function, declarations in self._declared.items():
            for definition in self._defined.get(function, []):
                # Ops that share a kernel may have other names for its parameters.
                faults = [_misplaced(definition, each) for each in declarations]
                if all(faults):
                    raise BuildError(
                        f"{definition.where}: {declarations[0].op}: {faults[0]}. Arguments are "
                        f"passed by position, so reorder the spec's, or write\n{declarations[0]}"
                    )

    def explain(self, log: str) -> list[str]:
        """The causes of a failed build, as far as they are known."""
        found = (self._explain(function, log) for function in self._declared)
        causes = [cause for cause in found if cause]
        if "multiple definition" in log and ".cc.cu.o" in log:
            causes.append(
                "A file with PADDLE_EXT_INSTANTIATE_PORTABLE is compiled once for each device. Put "
                "what is neither a template nor inline inside #ifndef PADDLE_EXT_GPU_PASS."
            )
        return causes

    def _explain(self, function: str, log: str) -> str | None:
        declared, definitions = self._declared[function][0], self._defined.get(function, [])
        unlinked = re.findall(rf"undefined [^\n]*\b{self._namespace}::{function}\b[^\n]*", log)
        # The macro cannot instantiate a name that has two signatures.
        overloaded = re.search(
            rf"error[^\n]*overloaded[^\n]*\n(?:(?!.*error).*\n){{0,8}}.*INSTANTIATE_{function}\b"
            rf"|error[^\n]*(?:\b{function}\b[^\n]*overloaded|overloaded[^\n]*\b{function}\b)",
            log,
        )
        if not (unlinked or overloaded):
            return None
        wanted = f"in the namespace {self._namespace}, as\n{declared}"
        if not definitions:
            return f"{declared.op}: no file in ops/ defines {function}. Define it {wanted}"
        start = f"{definitions[0].where}: {declared.op}: {function}"
        if not overloaded and declared.parameters[0][1] == "dev_ctx":
            forms = {
                form
                for text in self._texts.values()
                for form in re.findall(rf"PADDLE_EXT_INSTANTIATE(\w*)\s*\(\s*{function}\b", text)
            }
            if any("CPUContext" in line for line in unlinked) and forms <= {"_GPU"}:
                return (
                    f"{start} is not instantiated. After it, write "
                    f"PADDLE_EXT_INSTANTIATE({function}); or, if it serves both devices, "
                    f"PADDLE_EXT_INSTANTIATE_PORTABLE({function});"
                )
            if any("GPUContext" in line for line in unlinked) and forms <= {""}:
                return (
                    f"{start} is not instantiated for the GPU. Write "
                    f"PADDLE_EXT_INSTANTIATE_GPU({function}); after it in a .cu file, or remove "
                    "gpu from the spec's kernel.devices."
                )
        return f"{start} does not have the signature that the spec asks for. Define it {wanted}"


def _declarations(library: Library) -> Iterator[_Declaration]:
    for op in library.ops:
        if op.kernel:
            parameters = [("const Context&", "dev_ctx"), *cpp_code.kernel_parameters(op)]
            yield _Declaration(op.name, f"{camel(op.kernel)}Kernel", parameters)
        if (function := cpp_code.own_function(op)) and (parameters := cpp_code.rule_parameters(op)):
            yield _Declaration(op.name, function, parameters)


def _code_of(data: bytes) -> str:
    """With the same lines, but no comments or strings."""
    return _COMMENT_OR_TEXT.sub(
        lambda found: " " + "\n" * found[0].count("\n"), data.decode(errors="replace")
    )


def _names_in(parameters: str) -> list[str]:
    count = 1
    while count:  # a template's arguments may have commas
        parameters, count = re.subn(r"<[^<>]*>", " ", parameters)
    last_words = (
        re.search(r"\w*(?=\s*$)", each.partition("=")[0]) for each in parameters.split(",")
    )
    return [word[0] if word else "" for word in last_words]


def _misplaced(definition: _Definition, declared: _Declaration) -> str | None:
    if len(definition.names) != len(declared.parameters):
        return None
    for name, (type_, wanted) in zip(definition.names, declared.parameters, strict=True):
        if name and wanted and name != wanted and (type_, name) in declared.parameters:
            return f"{declared.function} has {name} where the spec passes {wanted}"
    return None
