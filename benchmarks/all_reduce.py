"""A float32 all-reduce beside Gloo, Open MPI and the memory floor, then by each of our routes."""

from __future__ import annotations

import argparse
import ctypes
import os
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from common import ROOT, compile_library, print_table
from ranks import Repeat, has_mpi, join, median_seconds, repeated
from results import Result

from paddle_ext import collectives
from paddle_ext_codegen.builder import ensure_built

KIB = 1024
OURS, STOCK = "paddle_ext, from Python", "Gloo, from Python"
PEER, FLOOR = "Open MPI, native", "one pass over the buffer"


def load_loops(with_mpi: bool) -> ctypes.CDLL:
    flags = ["-std=c++17", f"-I{ROOT}", str(ensure_built() / "libpaddle_ext_runtime.so")]
    if with_mpi:
        flags += [
            "-DWITH_MPI",
            *subprocess.check_output(["mpicxx", "--showme"], text=True).split()[1:],
        ]
    return compile_library("all_reduce_loops.cc", *flags)


def native(loop: Any, x: Any, *extra: Any) -> Repeat:
    return lambda count: loop(ctypes.c_void_p(x.data_ptr()), ctypes.c_int64(x.size), count, *extra)


def by_route(name: Any, repeat: Repeat) -> Repeat:
    def forced(count: int) -> None:
        collectives.force_route(name)
        repeat(count)
        collectives.force_route(None)

    return forced


def compare(
    title: str, sizes: Sequence[int], contenders: Callable[[Any], dict[str, Repeat]]
) -> dict[str, dict[str, float]]:
    # Zeros, which stay finite however often they are added, written so that they have real pages.
    times = [median_seconds(contenders(paddle.ones([size // 4]) * 0)) for size in sizes]
    labels = [f"{s // KIB**2} MiB" if s >= KIB**2 else f"{s // KIB} KiB" for s in sizes]
    rows = ([name, *(f"{1e6 * column[name]:,.1f}" for column in times)] for name in times[0])
    if dist.get_rank() == 0:
        print_table(f"{title}, {dist.get_world_size()} ranks", ["µs", *labels], rows)
    return dict(zip(labels, times, strict=True))


def record(size: str, seconds: dict[str, float]) -> None:
    us = {name: 1e6 * each for name, each in seconds.items()}
    Result(
        f"All-reduce of {size}", "µs", us[OURS], us[STOCK], us[FLOOR], us.get(PEER), "Open MPI"
    ).record()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    join(parser.parse_args().ranks, under_mpi=True)
    with_mpi = has_mpi() and "OMPI_COMM_WORLD_RANK" in os.environ
    loops = load_loops(with_mpi)
    if with_mpi:
        loops.start_mpi()

    def peers(x: Any) -> dict[str, Repeat]:
        return {
            OURS: repeated(lambda: collectives.all_reduce(x)),
            STOCK: repeated(lambda: dist.all_reduce(x)),
            "paddle_ext, native": native(loops.ours, x),
            **({PEER: native(loops.open_mpi, x)} if with_mpi else {}),
            FLOOR: native(loops.one_pass, x, ctypes.c_float(0)),
        }

    def routes(x: Any) -> dict[str, Repeat]:
        names = ("one_shot", "two_shot", "paddle")
        return {name: by_route(name, native(loops.ours, x)) for name in names}

    times = compare("All-reduce", [4 * KIB, 64 * KIB, KIB**2, 32 * KIB**2], peers)
    if dist.get_rank() == 0:
        for size in ("64 KiB", "32 MiB"):
            record(size, times[size])
    compare("Each route, native", [KIB * 4**power for power in range(8)], routes)
    if with_mpi:
        loops.stop_mpi()


if __name__ == "__main__":
    main()
