"""The README's tables and chart, from the benchmarks that `make bench` has just run."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from common import ROOT, markdown_table, print_table
from matplotlib.figure import Figure
from results import FOLDER, Result, Step, recorded
from training_step import OURS, OURS_WITHOUT_RECOMPUTE, PEERS, STOCK

COLUMNS = 2
COLOURS = {
    OURS: "#0072b2",
    OURS_WITHOUT_RECOMPUTE: "#56b4e9",
    **dict.fromkeys(PEERS, "#999999"),
    STOCK: "#e69f00",
}
TITLES = ["`paddle_ext`", "With `recompute=False`", "PyTorch", "`torch.compile`", "Stock Paddle"]


def show(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(result: Result) -> list[str]:
    peer = f"{show(result.peer)} ({result.peer_name})" if result.peer else ""
    figures = [f"**{show(result.ours)}**", show(result.stock), peer, show(result.floor)]
    return [f"{result.part}, {result.unit}", *figures]


def cells(step: Step, measure: str) -> list[str]:
    return [show(step.figures.get(each, {}).get(measure)) for each in COLOURS]


def time_table(steps: Sequence[Step]) -> str:
    rows = ([step.model, *cells(step, "ms"), show(step.floor)] for step in steps)
    return markdown_table(["Step, ms", *TITLES, "Floor"], rows)


def memory_table(steps: Sequence[Step], measure: str, title: str) -> str:
    rows = ([step.model, *cells(step, measure)] for step in steps)
    return markdown_table([f"{title}, MiB", *TITLES], rows)


def ratios(step: Step) -> list[str]:
    """To the faster of the two peers."""
    peers = [step.figures[each] for each in PEERS if each in step.figures]
    peer = min(peers, key=lambda figures: figures["ms"])
    shown = [(OURS_WITHOUT_RECOMPUTE, "ms"), (OURS_WITHOUT_RECOMPUTE, "peak")]
    shown += [(OURS, "ms"), (OURS, "peak"), (OURS, "activations")]
    return [f"{step.figures[ours][measure] / peer[measure]:.2f}" for ours, measure in shown]


def ratio_table(steps: Sequence[Step]) -> str:
    header = ["Ours / PyTorch", "Threads", "With `recompute=False`: time", "Peak"]
    header += ["By default: time", "Peak", "Activations"]
    rows = ([each.model, str(each.threads), *ratios(each)] for each in steps)
    return markdown_table(header, rows)


def sections(steps: Sequence[Step]) -> dict[str, str]:
    """By the names of the comments that enclose them in the manual."""
    one, two = ([each for each in steps if each.threads == count] for count in (1, 2))
    compared = [each for each in steps if each.figures.keys() & PEERS]
    return {
        "one thread": time_table(one),
        "two threads": time_table(two),
        "peak": memory_table(one, "peak", "Peak resident size"),
        "activations": memory_table(one, "activations", "Activations"),
        "ratios": ratio_table(compared),
    }


def write(page: Path, tables: dict[str, str]) -> None:
    pattern = re.compile(r"(<!-- measured: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda m: f"{m[1]}\n{tables[m[2]]}\n\n{m[3]}", page.read_text()))


def draw(steps: Sequence[Step], picture: Path) -> None:
    rows = -(-len(steps) // COLUMNS)
    figure = Figure((4.5 * COLUMNS, 1.6 * rows), layout="constrained")
    for index, step in enumerate(steps, 1):
        bars = [(each, step.figures[each]["ms"], COLOURS[each]) for each in step.figures]
        names, values, colours = zip(*bars, ("floor", step.floor, "#dddddd"), strict=True)
        axes = figure.add_subplot(rows, COLUMNS, index)
        drawn = axes.barh(names, values, color=colours)
        axes.bar_label(drawn, [show(value) for value in values], padding=3)
        axes.set_title(f"{step.model}, ms", fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(names) - 0.4, -0.6))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the steps into the manual")
    writes = parser.parse_args().write
    if not (steps := recorded(Step)):
        sys.exit("no training step has been measured yet: run `make bench`")
    tables = sections(steps)
    for name, table in tables.items():
        print(f"\n{name.capitalize()}\n\n{table}")
    if parts := recorded(Result):
        header = ["", "`paddle_ext`", "Stock Paddle", "Best peer", "Floor"]
        print_table("Parts", header, map(row, parts))
    chart = (ROOT / "docs" if writes else FOLDER) / "headline.svg"
    draw([each for each in steps if each.threads == 1], chart)
    print(f"\nThe chart is {chart}")
    for page in ("README.md", "docs/reference/performance.md") if writes else ():
        write(ROOT / page, tables)
