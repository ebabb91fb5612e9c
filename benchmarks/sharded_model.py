"""A step with `shard_parameters=True`, beside plain data parallelism and PyTorch's FSDP on Gloo.

Each contender has two ranks of one thread, in processes of their own. None recomputes.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from step_workloads import DECAY, RATE, Workload, batches

RANKS, WARM_UP = 2, 2
WORKLOAD = Workload("llama", 4096, 8, 512, 8, 1536, batch=2, length=128)
OVER_TCP = ", over TCP"  # as Gloo sends. Otherwise our ranks share memory
PLAIN, SHARDED, STOCK = "our AdamW alone", "shard_parameters=True", "Paddle's DataParallel"
OURS = (PLAIN, SHARDED, PLAIN + OVER_TCP, SHARDED + OVER_TCP)
PEERS = ("PyTorch's DDP", "PyTorch's FSDP")


def paddle_step(contender: str) -> Callable[..., float]:
    import paddle
    import step_paddle
    from common import example

    import paddle_ext

    example("launch").join_ranks()
    if contender.endswith(OVER_TCP):
        paddle_ext.collectives.force_route("paddle")
    model = step_paddle.build(WORKLOAD)
    if contender == STOCK:
        model, adamw = paddle.DataParallel(model), paddle.optimizer.AdamW
    else:
        model, adamw = (
            paddle_ext.to_static(model, recompute=False),
            paddle_ext.DistributedFusedAdamW,
        )
    if contender.startswith(SHARDED):
        mesh = paddle.distributed.ProcessMesh(list(range(RANKS)), dim_names=["dp"])
        paddle_ext.sharding.parallelize(model, mesh, "dp", shard_parameters=True)
    return step_paddle.stepping(
        model, adamw(RATE, parameters=model.parameters(), weight_decay=DECAY)
    )


def torch_step(contender: str, rank: int, folder: Path) -> Callable[..., float]:
    import step_torch
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", None, RANKS, rank)
    model = step_torch.build(WORKLOAD)
    if contender.endswith("FSDP"):
        mesh = torch.distributed.init_device_mesh("cpu", (RANKS,))
        for module in (*model.h, model):
            fully_shard(module, mesh=mesh)
        return step_torch.stepping(model, model)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return step_torch.stepping(model, wrapped)


def work(contender: str, folder: Path, steps: int) -> None:
    """A process imports only its own framework, which counts towards its memory."""
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    step = torch_step(contender, rank, folder) if contender in PEERS else paddle_step(contender)
    data = itertools.islice(batches(WORKLOAD), rank, None, RANKS)
    losses, seconds = [step(*next(data)) for _ in range(WARM_UP)], []
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    used = time.process_time()
    for _ in range(steps):
        batch, start = next(data), time.perf_counter()
        losses.append(step(*batch))
        seconds.append(time.perf_counter() - start)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    report = {"losses": losses, "ms": 1e3 * statistics.median(seconds), "mib": int(peak) / 1024}
    report["cpu"] = 1e3 * (time.process_time() - used) / steps
    (folder / f"{rank}.json").write_text(json.dumps(report))


def compare(contenders: list[str], steps: int) -> None:
    from common import print_table
    from ranks import launch

    found: dict[str, Any] = {}
    for contender in contenders:
        with tempfile.TemporaryDirectory() as folder:
            if launch(RANKS, [__file__, "--steps", str(steps), "--job", contender, folder]) != 0:
                sys.exit(f"{contender} failed")
            found[contender] = json.loads(Path(folder, "0.json").read_text())
        if not np.allclose(found[contender]["losses"], found[contenders[0]]["losses"], rtol=1e-4):
            sys.exit(f"{contender} does not train as {contenders[0]} does: {found}")
    plain = {SHARDED: PLAIN, SHARDED + OVER_TCP: PLAIN + OVER_TCP, PEERS[1]: PEERS[0]}
    rows = []
    for name, report in found.items():
        ratio = f"{report['ms'] / found[plain[name]]['ms']:.2f}" if plain.get(name) in found else ""
        rows.append(
            [name, f"{report['ms']:,.0f}", ratio, *(f"{report[x]:,.0f}" for x in ("cpu", "mib"))]
        )
    header = ["Step", "ms", "Time over the row above", "CPU ms", "Peak RSS, MiB"]
    print_table(f"A Llama of {WORKLOAD.layers} layers on {RANKS} ranks", header, rows)


if __name__ == "__main__":
    usable = [STOCK, *OURS, *(PEERS if importlib.util.find_spec("torch") else ())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=usable, default=usable)
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        work(args.job[0], Path(args.job[1]), args.steps)
    else:
        compare(args.contenders, args.steps)
