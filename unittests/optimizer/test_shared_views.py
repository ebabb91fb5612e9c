"""What Paddle's `_share_cuda` reads of a view of our flat buffer, with Paddle's own header."""

import ctypes
import subprocess
from pathlib import Path

import paddle
import pytest
from support import ROOT
from support.modes import LAMB, Training

from paddle_ext_codegen.builder import find_paddle
from paddle_ext_codegen.builder.environment import find_compiler

HEADERS = find_paddle().root / "include"

# A CPU wheel has no `_share_cuda`. It exports the base, and sends the tensor's distance from that.
PROBE = """
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/memory/allocation/allocator.h"
#include "runtime/abi/paddle_symbols.h"

extern "C" void* base_of(_object* object) {
  const auto dense = paddle::pybind::UnSafeGetTensorFromPyObject(object).impl();
  const auto* holder = static_cast<phi::DenseTensor*>(dense.get())->Holder().get();
  const auto* based = dynamic_cast<const paddle::memory::allocation::Allocation*>(holder);
  return based == nullptr ? nullptr : based->base_ptr();
}
"""


@pytest.mark.skipif(
    not (HEADERS / "paddle/phi/core/memory/allocation/inlined_vector.h").exists(),
    reason="this wheel cannot compile its allocator.h",
)
def test_a_view_knows_the_block_that_its_buffer_lies_in(tmp_path: Path) -> None:
    root = find_paddle().root
    folders = [HEADERS, HEADERS / "third_party", ROOT, ROOT / "runtime" / "compat"]
    build = [find_compiler(), "-std=c++17", "-w", "-fPIC", "-shared", "-o", tmp_path / "probe.so"]
    build += [*(f"-I{folder}" for folder in folders), "-xc++", "-", "-xnone"]
    subprocess.run([*build, root / "base" / "libpaddle.so"], input=PROBE, text=True, check=True)
    base_of = ctypes.PyDLL(str(tmp_path / "probe.so")).base_of
    base_of.argtypes, base_of.restype = [ctypes.py_object], ctypes.c_void_p
    assert base_of(paddle.ones([3])) is not None

    run = Training("dygraph", LAMB.ours())
    run.train([0])
    base = base_of(run.optimizer._mode.handles["fp32_fused_param"])
    parameters = run.model.parameters()
    assert len({parameter.data_ptr() for parameter in parameters}) > 1
    assert base is not None
    assert [base_of(parameter) for parameter in parameters] == [base] * len(parameters)
