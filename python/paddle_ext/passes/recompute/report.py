"""What `recompute_layers` returns."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LayerReport:
    """One layer that was found or given."""

    ops: range  # positions in the global block, before the pass
    attentions: int
    recomputed: bool
    saved_bytes: int | None  # None if sizes are unknown
    kept: tuple[str, ...]  # the kinds of op whose results stay because they cannot run twice


@dataclass(frozen=True)
class RecomputeReport:
    """Peaks are predicted bytes beyond parameters, optimizer state and feeds."""

    layers: list[LayerReport] = field(default_factory=list)
    peak_bytes_before: int | None = None
    peak_bytes: int | None = None
    unknown_sizes: str | None = None  # why there is no prediction

    def __str__(self) -> str:
        if not self.layers:
            return "No transformer layer was found."
        table = [["Layer", "Ops", "Attentions", "Recomputed", "Saved", "Not run twice"]]
        for index, layer in enumerate(self.layers):
            ops = f"{layer.ops.start}-{layer.ops.stop - 1}"
            recomputed, saved = "yes" if layer.recomputed else "no", show_bytes(layer.saved_bytes)
            kept = ", ".join(layer.kept)
            table.append([str(index), ops, str(layer.attentions), recomputed, saved, kept])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        if self.unknown_sizes:
            return "\n".join([*lines, f"No prediction: {self.unknown_sizes}."])
        before, after = show_bytes(self.peak_bytes_before), show_bytes(self.peak_bytes)
        return "\n".join([*lines, f"Predicted peak: {after}, from {before}."])


def show_bytes(count: int | None) -> str:
    if count is None:
        return "?"
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
