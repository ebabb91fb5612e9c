"""Seeded random formulas with inputs that fit them, and Python's own reading of their text."""

import ast
import math
import random
from dataclasses import dataclass

import numpy as np

from paddle_ext_codegen.formula.parser import parse
from paddle_ext_codegen.formula.shapes import output_shapes

# Each is defined, and of moderate size, for all operands of moderate size.
_UNARY = (
    "-{0}",
    "abs({0})",
    "sqrt({0} * {0} + 0.5)",
    "rsqrt({0} ** 2 + 1)",
    "exp(-abs({0}))",
    "log(abs({0}) + 0.5)",
    "log1p({0} * {0})",
    "tanh({0})",
    "sigmoid({0})",
    "erf({0})",
    "sin({0})",
    "cos({0})",
    "tanh({0}) ** 3",
    "(abs({0}) + 0.5) ** -1.5",
    "{0} * alpha",
    "where({0} > 0.1, log({0}), {0})",
    "where(flag, {0}, 0.5 * {0})",
)
_BINARY = (
    "{0} + {1}",
    "{0} - 0.7 * {1}",
    "{0} * {1}",
    "{0} / (1 + {1} * {1})",
    "maximum({0}, {1} + 0.013)",
    "minimum({0}, {1} - 0.017)",
    "(1 + sigmoid({0})) ** tanh({1})",
    "where({0} < {1} + 0.011, {0}, 2 * {1})",
    "where(({0} > 0.21) & ~({1} >= 0.31), sqrt({0}), {1})",
)
_REDUCTIONS = ("0.3 * sum({0})", "mean({0})", "amax({0})")


@dataclass(frozen=True)
class RandomFormula:
    text: str
    inputs: tuple[str, ...]
    attributes: dict[str, str]  # their types
    outputs: tuple[str, ...]

    def parsed(self):
        return parse(self.text, self.inputs, self.attributes, self.outputs)

    def entry(self, name):
        """As an op of a spec file."""
        arguments = [f"Tensor {n}" for n in self.inputs]
        arguments += [f"{kind} {n}" for n, kind in self.attributes.items()]
        return (
            f"- op : {name}\n  args : ({', '.join(arguments)})\n"
            f"  output : {', '.join(f'Tensor({n})' for n in self.outputs)}\n  compute : |\n"
        ) + "".join(f"    {line}\n" for line in self.text.splitlines())

    def arguments(self, seed, rows=(2, 3), size=3, broadcast=True):
        """Arrays and attributes by name. Some arrays lack axes, or have axes of 1."""
        rng, formula = np.random.default_rng(seed), self.parsed()
        shapes = {name: (*rows, size * length.pieces) for name, length in formula.inputs.items()}
        for name in rng.permutation(self.inputs) if broadcast else ():
            thin = tuple(1 if rng.random() < 0.3 else n for n in shapes[name])
            thin = thin[rng.choice([0, 0, 1, len(thin) - 1, len(thin)]) :]
            try:
                output_shapes(formula, shapes | {name: thin})
            except ValueError:
                continue
            shapes[name] = thin
        values = {"alpha": 0.75, "flag": bool(seed % 2)}
        arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
        return arrays | {name: values[name] for name in self.attributes}


def random_formula(seed, steps=6):
    rng = random.Random(seed)
    pieces = dict.fromkeys("xyz"[: rng.randint(1, 3)], 2)  # 0 for one number for each row
    unused, lines = list(pieces), []

    def take(fits):
        choices = [n for n in unused if fits(pieces[n])] or [n for n in pieces if fits(pieces[n])]
        name = rng.choice(choices if rng.random() < 0.7 else [n for n in pieces if fits(pieces[n])])
        unused[:] = [n for n in unused if n != name]
        return name

    def define(expression, count, parts=1):
        names = [f"t{len(pieces) + index}" for index in range(parts)]
        lines.append(f"{', '.join(names)} = {expression}")
        pieces.update(dict.fromkeys(names, count))
        unused.extend(names)

    for choice in rng.choices(("unary", "binary", "reduce", "split"), (3, 4, 2, 1), k=steps):
        if choice == "reduce":
            define(rng.choice(_REDUCTIONS).format(take(bool)), 0)
        elif choice == "split" and 1 in pieces.values():
            define(f"concat({take(lambda n: n == 1)}, -{take(lambda n: n == 1)})", 2)
        elif choice == "split":
            define(f"split({take(lambda n: n == 2)})", 1, parts=2)
        elif choice == "unary":
            define(rng.choice(_UNARY).format(a := take(lambda n: True)), pieces[a])
        else:
            a = take(lambda n: True)
            b = take(lambda n, own=pieces[a]: 0 in (n, own) or n == own)
            define(rng.choice(_BINARY).format(a, b), max(pieces[a], pieces[b]))

    groups = [[n for n in unused if pieces[n] == count] for count in range(3)]
    results = [" + ".join(group) for group in groups if group]
    outputs = ("out", "second", "third")[: len(results)]
    text = "\n".join(lines + [f"{n} = {r}" for n, r in zip(outputs, results, strict=True)]) + "\n"
    attributes = {n: kind for n, kind in (("alpha", "float"), ("flag", "bool")) if n in text}
    return RandomFormula(text, tuple(n for n in pieces if n in "xyz"), attributes, outputs)


NUMPY = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "log1p", "tanh", "sin")},
    **{name: getattr(np, name) for name in ("cos", "where", "minimum", "maximum", "pi", "inf")},
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sum": lambda x: np.sum(np.atleast_1d(x), -1, keepdims=np.ndim(x) > 0),
    "mean": lambda x: np.mean(np.atleast_1d(x), -1, keepdims=np.ndim(x) > 0),
    "amax": lambda x: np.max(np.atleast_1d(x), -1, keepdims=np.ndim(x) > 0),
    "split": lambda x, count: np.split(x, count, -1),
    "concat": lambda *rows: np.concatenate(np.broadcast_arrays(*map(np.atleast_1d, rows)), -1),
}


def run_as_python(text, arguments, outputs, functions=NUMPY):
    """The outputs that Python gives for a test's own formula, with no help from our parser."""
    tree = ast.parse(text)
    for step in tree.body:
        if isinstance(step.targets[0], ast.Tuple):
            step.value.args.append(ast.Constant(len(step.targets[0].elts)))
    scope = {**functions, **arguments}
    with np.errstate(all="ignore"):
        exec(compile(ast.fix_missing_locations(tree), "<formula>", "exec"), scope)
    return {name: scope[name] for name in outputs}
