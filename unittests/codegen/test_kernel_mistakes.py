"""What the build says about a kernel that does not fit its spec."""

import pytest

from paddle_ext_codegen.builder import BuildError
from paddle_ext_codegen.builder.kernel_source import KernelSource
from paddle_ext_codegen.builder.package import ensure_package_built, find_package
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.cli import main

SPEC = """
- op : {0}
  args : (Tensor x, Tensor[] others, float low, float high)
  output : Tensor(out)
  infer_meta : {{outputs : {{out : like(x)}}}}
  kernel : {{func : {0}}}
"""
KERNEL = """#include "generated/ops.h"
namespace clip_ops {{
template <typename T, typename Context>
void {0}Kernel(const Context& dev_ctx, const phi::DenseTensor& x,  // high, low)
               const std::vector<const phi::DenseTensor*>& /*others*/, {1},
               phi::DenseTensor* out) {{}}
{2}
}}
"""


def failure_of(folder, kernels):
    """`kernels` has each op's attributes as its kernel takes them, and whether it has the macro."""
    assert main(["new", str(folder / "clip_ops")]) == 0
    package = find_package(folder / "clip_ops")
    for file in package.ops.iterdir():
        file.unlink()
    for name, kernel in kernels.items():
        (package.ops / f"{name}.yaml").write_text(SPEC.format(name))
        if kernel:
            macro = "// " * (not kernel[1]) + f"PADDLE_EXT_INSTANTIATE({name.title()}Kernel);"
            (package.ops / f"{name}.cc").write_text(KERNEL.format(name.title(), kernel[0], macro))
    with pytest.raises(BuildError) as failure:
        ensure_package_built(package)
    return str(failure.value).replace(f"{package.ops}/", "")


@pytest.mark.parametrize("attributes", ["float high, float low", "float high, float"])
def test_attributes_in_another_order_are_refused(tmp_path, attributes):
    message = failure_of(tmp_path, {"clip": (attributes, True)})
    assert message.startswith("clip.cc:4: clip: ClipKernel has high where the spec passes low.")
    assert "float low,\n      float high," in message


def test_loop_with_the_name_of_its_kernel_is_not_taken_for_it(tmp_path):
    (spec := tmp_path / "clip.yaml").write_text(SPEC.format("clip"))
    loop = "void ClipKernel(const T* x, T* out, float low, float high, int rows, int n) {}"
    text = f"namespace loops {{ {loop} }}\n" + KERNEL.format("Clip", "float high, float low", "")
    source = KernelSource(load_library([spec]), {tmp_path / "clip.cu": text.encode()}, "clip")
    with pytest.raises(BuildError, match=r"clip\.cu:5: clip: ClipKernel has high where"):
        source.check_order()


@pytest.mark.slow
def test_wrong_signature_gets_the_right_one(tmp_path):
    message = failure_of(tmp_path, {"clip": ("double low, float high", True)})
    _, _, cure = message.partition("clip.cc:4: clip: ClipKernel does not have the signature")
    assert "float low,\n      float high," in cure


@pytest.mark.slow
def test_missing_macro_and_missing_kernel_are_named(tmp_path):
    kernels = {"bare": ("float a, float b", False), "absent": None, "fine": ("float, float", True)}
    message = failure_of(tmp_path, kernels)
    assert "bare.cc:4: bare: BareKernel is not instantiated. After it, write PADDLE_EXT" in message
    assert "absent: no file in ops/ defines AbsentKernel" in message
    assert "FineKernel" not in message
