"""Stores this version's API and sample files in data/release_<version>, for test_released.py.

Run it once at a release, and name an op spec that uses every key: the last release's, with any new
keys. What it wrote is never changed afterwards.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import paddle
from paddle import static
from paddle.base.proto import framework_pb2
from support import ROOT, launch, public_api, released
from support.modes import Session

import paddle_ext
from paddle_ext_codegen.cli import main as command

FOLDER = ROOT / "unittests" / "data" / f"release_{paddle_ext.__version__}"


def store_api(name, api):
    lines = [f"{json.dumps(key)}: {json.dumps(facts)}" for key, facts in sorted(api.items())]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def store_programs(mode):
    folder = FOLDER / mode
    session = Session(mode)
    with session.build():
        inputs = [static.data("x", [-1, 4]), static.data("mask", [-1, 5], "uint8")]
        with paddle.no_grad():
            outputs = list(released.EveryOp()(*inputs))
    session.start()
    with session.running():
        path, executor = str(folder / "inference"), session.executor
        static.save_inference_model(path, inputs, outputs, executor, program=session.main)

    training = released.Training(mode).train(range(released.STEPS))
    with training.running(), tempfile.TemporaryDirectory() as scratch:
        static.save(training.main, f"{scratch}/trained")
        for name in ("trained.pdparams", "trained.pdopt"):
            shutil.copyfile(Path(scratch, name), folder / name)
    untouched = released.Training(mode)
    with untouched.running():
        paddle.save(untouched.main, str(folder / "main.program"))
        paddle.save(untouched.startup, str(folder / "startup.program"))
    if mode == "old_ir":
        for name in ("inference.pdmodel", "main.program", "startup.program"):
            drop_call_stacks(folder / name)


def drop_call_stacks(path):
    """They name this machine's files."""
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for op in (op for block in program.blocks for op in block.ops):
        for attribute in [a for a in op.attrs if a.name == "op_callstack"]:
            op.attrs.remove(attribute)
    path.write_bytes(program.SerializeToString())


def store_jit():
    specs = [static.InputSpec([-1, 4], name="x")]
    paddle.jit.save(paddle.jit.to_static(released.Model(), specs), str(FOLDER / "jit" / "model"))


def store_state_dict():
    run, schedule = released.accumulating()
    run.train([1, 2])
    schedule.step()
    run.train([3])
    paddle.save(run.optimizer.state_dict(), str(FOLDER / "state_dict.pdopt"))


def store_partitioned_checkpoint():
    paddle.distributed.init_parallel_env()
    paddle.enable_static()
    model, optimizer, plan = released.partitioned(ranks=2)
    plan.initialize(executor := static.Executor())
    for seed in range(released.STEPS):
        plan.run(executor, {"x": released.batch(seed)})
    optimizer.save(FOLDER / "partitioned_checkpoint", model)


def store_package():
    """Zipped, so that no formatter or search-and-replace brings it up to date."""
    with tempfile.TemporaryDirectory() as scratch:
        assert command(["new", f"{scratch}/kept_ops"]) == 0
        shutil.make_archive(str(FOLDER / "package"), "zip", scratch)


if __name__ == "__main__":
    if launch["is_worker"]():
        store_partitioned_checkpoint()
        sys.exit()
    FOLDER.mkdir()
    store_api("api.json", public_api.describe())
    shutil.copyfile(sys.argv[1], FOLDER / "spec.yaml")
    store_api("spec.json", public_api.describe_spec(FOLDER / "spec.yaml"))
    store_programs("pir")
    store_programs("old_ir")
    store_jit()
    store_state_dict()
    store_package()
    sys.exit(launch["start_workers"](2))
