"""The manual's pages and their code blocks, as docs/internals/development.md describes them."""

import re
from dataclasses import dataclass

from support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# It needs a build, so test_tutorial.py follows it as a user of our wheel.
TUTORIAL = DOCS / "tutorials" / "writing-an-op.md"
# These need one too, which test_kernel_guides.py makes.
KERNEL_GUIDES = [DOCS / "guides" / "writing-a-kernel.md", DOCS / "guides" / "custom-ops.md"]

FENCE = re.compile(
    r"(?:`(?P<path>[\w/.]+)`:\n\n)?^(?P<indent> *)```(?P<language>[^\n]*)\n(?P<text>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)
NOT_RUN = re.compile(r"# Not run by the tests: \w")


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    path: str | None  # the file that it goes in, if the sentence before it ends with one
    line: int


def name_of(page):
    """Two parts of the manual may have a page of the same name."""
    return f"{page.parent.name}-{page.stem}" if DOCS in page.parents else page.stem


def blocks(page):
    text = page.read_text("utf-8")
    return [
        Block(
            fence["language"],
            re.sub(f"(?m)^{fence['indent']}", "", fence["text"]),
            fence["path"],
            text.count("\n", 0, fence.start("text")) + 1,
        )
        for fence in FENCE.finditer(text)
    ]


def examples(page):
    """Each Python block that can run, with the output that the page shows for it, or None."""
    found = blocks(page)
    return [
        (block, after.text if after and after.language == "output" else None)
        for block, after in zip(found, [*found[1:], None], strict=False)
        if block.language == "python" and not NOT_RUN.match(block.text)
    ]


def pages_with_examples(*, on_ranks):
    def needs_ranks(page):
        return any("init_parallel_env()" in block.text for block, _ in examples(page))

    built = (TUTORIAL, *KERNEL_GUIDES)
    return [p for p in PAGES if p not in built and examples(p) and needs_ranks(p) == on_ranks]
