"""What a spec says, as frozen values that know where they were written. No C++ appears here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .errors import Location


@dataclass(frozen=True)
class Located:
    where: Location = field(compare=False, repr=False)


@dataclass(frozen=True)
class Text(Located):
    """A name, or any other piece of the spec that is kept as it was written."""

    value: str


@dataclass(frozen=True)
class Code(Text):
    """Text of several lines, which knows the place of each of its offsets."""

    locate: Callable[[int], Location] = field(compare=False, repr=False)


def has(texts: Iterable[Text], name: str) -> bool:
    return any(text.value == name for text in texts)


@dataclass(frozen=True)
class Pair(Located):
    key: str
    value: str


@dataclass(frozen=True)
class Input(Located):
    name: str
    is_list: bool

    def __str__(self) -> str:
        return f"Tensor{'[]' * self.is_list} {self.name}"


@dataclass(frozen=True)
class Attribute(Located):
    name: str
    type: str
    default: str | None

    def __str__(self) -> str:
        return f"{self.type} {self.name}" + ("" if self.default is None else f" = {self.default}")


@dataclass(frozen=True)
class Output(Located):
    name: str
    is_list: bool
    size: str | None
    kind: str | None = None  # StringTensor, in Tensor(out@StringTensor)

    def __str__(self) -> str:
        kind = f"@{self.kind}" if self.kind else ""
        size = f"{{{self.size}}}" if self.size else ""
        return f"Tensor{'[]' * self.is_list}({self.name}{kind}){size}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    attributes: tuple[Attribute, ...]
    outputs: tuple[Output, ...]

    @property
    def arguments(self) -> tuple[Input | Attribute, ...]:
        return (*self.inputs, *self.attributes)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.arguments))}) -> {', '.join(map(str, self.outputs))}"


@dataclass(frozen=True)
class Forward(Located):
    """A backward op's restatement of its forward op."""

    name: str
    signature: Signature


_PRECEDENCE = {"if": 0, "+": 1, "-": 1, "*": 2, "//": 2, "%": 2, "negative": 3}
_TIGHTEST = 4


@dataclass(frozen=True)
class Term(Located):
    """An expression of an InferMeta rule.

    `form` is "name" or "number" (then `text` is that), "call" (`text` is the function), "list",
    "index", "slice", "omitted" (an end of a slice), "unknown" (a dimension that the kernel sets),
    "negative", "if" or an arithmetic sign.
    """

    form: str
    text: str = ""
    operands: tuple[Term, ...] = ()

    def __str__(self) -> str:
        level = _PRECEDENCE.get(self.form, _TIGHTEST)
        match self.form, self.operands:
            case "call", arguments:
                return f"{self.text}({', '.join(map(str, arguments))})"
            case "list", items:
                return f"[{', '.join(map(str, items))}]"
            case (("index" | "slice"), (whole, *bounds)):
                return f"{whole.beside(level)}[{':'.join(b.beside(1) for b in bounds)}]"
            case "negative", (operand,):
                return f"-{operand.beside(level)}"
            case "if", (condition, yes, no):
                return f"{yes.beside(1)} if {condition.beside(1)} else {no}"
            case sign, (left, right):
                return f"{left.beside(level)} {sign} {right.beside(level + 1)}"
        return self.text

    def beside(self, level: int) -> str:
        """As it is written next to an operator of that precedence."""
        return f"({self})" if _PRECEDENCE.get(self.form, _TIGHTEST) < level else str(self)


@dataclass(frozen=True)
class Check(Located):
    """A chain of comparisons, with one more term than operators, or one `in` and its list."""

    terms: tuple[Term, ...]
    operators: tuple[str, ...]

    def __str__(self) -> str:
        links = zip(self.operators, self.terms[1:], strict=True)
        rest = (f" {operator} {term.beside(1)}" for operator, term in links)
        return self.terms[0].beside(1) + "".join(rest)

    @property
    def alternatives(self) -> tuple[Check, ...]:
        """Checks without `in`, of which one must hold."""
        if self.operators != ("in",):
            return (self,)
        value, choices = self.terms
        return tuple(Check(self.where, (value, choice), ("==",)) for choice in choices.operands)


@dataclass(frozen=True)
class Like(Located):
    """An output with the shape and dtype of an input."""

    output: str
    input: str

    def __str__(self) -> str:
        return f"like({self.input})"


@dataclass(frozen=True)
class Shaped(Located):
    output: str
    dtype: Term
    shape: Term  # a list

    @property
    def depends_on_data(self) -> bool:
        return any(dim.form == "unknown" for dim in self.shape.operands)

    def __str__(self) -> str:
        return f"{self.dtype.beside(1)}{self.shape if self.shape.operands else '[()]'}"


@dataclass(frozen=True)
class InferMeta:
    func: Text | None = None
    param: tuple[Text, ...] | None = None
    checks: tuple[Check, ...] = ()
    outputs: tuple[Like | Shaped, ...] = ()


@dataclass(frozen=True)
class Kernel:
    func: Text
    data_type: Text | None
    dtypes: tuple[Text, ...]
    devices: tuple[Text, ...] = ()
    host: tuple[Text, ...] = ()
    param: tuple[Text, ...] | None = None
    backend: Text | None = None


@dataclass(frozen=True)
class Op(Located):
    name: str
    signature: Signature
    forward: Forward | None = None
    backward: Text | None = None
    infer_meta: InferMeta = InferMeta()
    kernel: Kernel | None = None
    no_kernel: bool = False  # `kernel : none`
    stock_name: str | None = None  # in `op : name (stock_name)`
    optional: tuple[Text, ...] = ()
    intermediate: tuple[Text, ...] = ()
    no_need_buffer: tuple[Text, ...] = ()
    skip_transform: tuple[Text, ...] = ()
    inplace: tuple[Pair, ...] = ()  # input -> output
    view: tuple[Pair, ...] = ()  # input -> output
    invoke: Text | None = None
    compute: Code | None = None
    sharding: Text | None = None
    amp: Text | None = None
    traits: tuple[Text, ...] = ()
    tags: tuple[Text, ...] = ()
    legacy_names: tuple[Pair, ...] = ()
    python_name: Text | None = None
    positional: tuple[Text, ...] | None = None
    doc: str = ""
    arg_docs: tuple[Pair, ...] = ()
    sends_gradient_by: str | None = None  # what `backward` named, if that gives no input a gradient
    # Keys of Paddle's dialect, such as `kernel.layout`, that nothing can be generated from.
    unsupported: tuple[Text, ...] = ()
