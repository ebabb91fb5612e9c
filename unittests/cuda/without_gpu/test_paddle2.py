"""What `pip install paddlepaddle-gpu` gives, in an environment of its own, on CPU tensors."""

import os
import subprocess
import sys

import pytest
from support import ROOT, build_folder, files_of_tests

PACKAGES = ["paddlepaddle-gpu==2.6.2", "numpy<2", "-e", f"{ROOT}[test]"]
FILES = (
    "init_op update_op optimizer optimizer_input mixed_precision views checkpoint state_dict norms"
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="it has no wheel for this Python"),
]


@pytest.fixture(scope="module")
def python():
    folder = build_folder("paddle2", PACKAGES)
    if not (folder / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [folder / "bin" / "pip", "install", "-q", "--no-compile", *PACKAGES], check=True
        )
        (folder / "complete").touch()

    def run(*arguments, **environment):
        # One architecture, because test_nvcc.py builds them all.
        environment = {**os.environ, "CUDAARCHS": "80", "CUDA_VISIBLE_DEVICES": "", **environment}
        command = [folder / "bin" / "python", *arguments]
        subprocess.run(command, cwd=ROOT / "unittests", env=environment, timeout=1500, check=True)

    return run


REGISTERED = """
import paddle, paddle_ext, yaml
FORMULA = {"devices": "cpu, gpu", "dtypes": "float32, float64, float16, bfloat16"}
kernels = paddle.base.core._get_all_register_op_kernels("phi")
for entry in yaml.safe_load(open("../ops.yaml")):
    if "invoke" in entry:  # it runs another entry's kernel
        continue
    name = entry.get("op") or entry["backward_op"]
    keys = kernels["ext_" + name.removesuffix("_")]
    gpu, cpu = ([key for key in keys if f"Place({place}" in key] for place in ("gpu", "cpu"))
    kernel = FORMULA if "compute" in entry else entry["kernel"]
    assert len(cpu) > len(kernel.get("dtypes", "float32").split(",")), (name, keys)
    assert len(gpu) == len(cpu) * ("gpu" in kernel.get("devices", "cpu")), (name, keys)
"""


def test_it_builds_and_imports_with_its_gpu_kernels_registered(python):
    python("-c", REGISTERED)


def test_ops_and_optimizer(python):
    python("-m", "pytest", "-q", "--tb=short", *files_of_tests(FILES))


PIR = """
import paddle, paddle_ext, pytest
with paddle.pir_utils.IrGuard(), pytest.raises(RuntimeError, match="PIR needs Paddle 3"):
    paddle_ext.collectives.all_reduced(paddle.static.data("x", [1]))
"""


def test_pir_says_that_it_needs_paddle_3(python):
    python("-c", PIR)
