"""The README's table and chart, from the benchmarks that `make bench` has just run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from common import print_table
from matplotlib.figure import Figure
from results import FOLDER, Result, recorded

COLUMNS = 2


def show(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(result: Result) -> list[str]:
    peer = f"{show(result.peer)} ({result.peer_name})" if result.peer else ""
    figures = [f"**{show(result.ours)}**", show(result.stock), peer, show(result.floor)]
    return [f"{result.part}, {result.unit}", *figures]


def draw(results: Sequence[Result], picture: Path) -> None:
    rows = -(-len(results) // COLUMNS)
    figure = Figure((4.5 * COLUMNS, 1.25 * rows), layout="constrained")
    for index, result in enumerate(results, 1):
        bars = [
            ("paddle_ext", result.ours, "#0072b2"),
            ("Stock Paddle", result.stock, "#e69f00"),
            (result.peer_name, result.peer, "#999999"),
            ("Floor", result.floor, "#dddddd"),
        ]
        names, values, colours = zip(*(bar for bar in bars if bar[1]), strict=True)
        axes = figure.add_subplot(rows, COLUMNS, index)
        drawn = axes.barh(names, values, color=colours)
        axes.bar_label(drawn, [show(value) for value in values], padding=3)
        axes.set_title(f"{result.part}, {result.unit}", fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.25 * max(values)), ylim=(3.6, -0.6))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    if not (results := recorded()):
        sys.exit("nothing has been measured yet: run `make bench`")
    header = ["", "`paddle_ext`", "Stock Paddle", "Best peer", "Floor"]
    print_table("Headline", header, map(row, results))
    draw(results, chart := FOLDER / "headline.svg")
    print(f"\nThe chart is {chart}")
