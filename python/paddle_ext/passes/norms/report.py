"""What `fuse_norms` did. It holds no part of the program, so it may outlive that."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fused:
    kind: str
    where: str
    shape: tuple[int, ...]
    begin_norm_axis: int
    epsilon: float
    has_scale: bool
    has_bias: bool
    note: str = ""

    def __str__(self) -> str:
        extras = ", scale" * self.has_scale + ", bias" * self.has_bias
        return (
            f"{self.kind} at {self.where}: {list(self.shape)} from axis {self.begin_norm_axis}, "
            f"epsilon {self.epsilon:g}{extras}{f' ({self.note})' * bool(self.note)}"
        )


@dataclass(frozen=True)
class Skipped:
    kind: str
    where: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} at {self.where}: {self.reason}"


@dataclass(frozen=True)
class FusionReport:
    fused: list[Fused] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"fuse_norms: {len(self.fused)} fused, {len(self.skipped)} skipped"]
        lines += [f"  fused {entry}" for entry in self.fused]
        lines += [f"  skipped {entry}" for entry in self.skipped]
        return "\n".join(lines)
