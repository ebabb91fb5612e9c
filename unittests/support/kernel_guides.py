"""A package with the files of the guides on kernels, and some ops for their tests."""

from paddle_ext_codegen.cli import main
from support.manual import KERNEL_GUIDES, blocks

MORE_SPECS = """
- op : draws
  args : (Tensor x, int64_t seed = 0)
  output : &outputs Tensor(integers), Tensor(uniform), Tensor(normal)
  infer_meta : &shapes
    outputs : {integers : "int64[shape(x)]", uniform : like(x), normal : like(x)}
  kernel : {func : draws, param : [seed], devices : [cpu, gpu]}

- op : draws_untagged
  args : (Tensor x, int64_t key = 0)
  output : *outputs
  infer_meta : *shapes
  kernel : {func : draws, param : [key], devices : [cpu, gpu]}

- op : gpu_double
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {outputs : {out : like(x)}}
  kernel : {func : gpu_double, dtypes : [float32], devices : [gpu]}

- op : spare_double
  args : (Tensor x)
  output : Tensor(out), Tensor(spare)
  infer_meta : {outputs : {out : like(x), spare : like(x)}}
  kernel : {func : spare_double, dtypes : [float32], devices : [cpu, gpu]}
  optional : spare
"""

MORE_KERNELS = """
#include "generated/ops.h"
#include "runtime/device/portable.h"

namespace my_ops {

template <typename T>
struct DrawEach {
  paddle_ext::Random random;
  int64_t* integers;
  T *uniform, *normal;

  PADDLE_EXT_INLINE void operator()(int64_t i) const {
    paddle_ext::Draws draws = random[i];
    integers[i] = draws.Integer();
    uniform[i] = draws.Uniform<T>();
    normal[i] = draws.Normal<T>();
  }
};

template <typename T, typename Context>
void DrawsKernel(const Context& dev_ctx, int64_t seed, phi::DenseTensor* integers,
                 phi::DenseTensor* uniform, phi::DenseTensor* normal) {
  using namespace paddle_ext;
  ForEachIndex(dev_ctx, integers->numel(),
               DrawEach<T>{NewRandom(dev_ctx, seed), Output<int64_t>(dev_ctx, integers),
                           Output<T>(dev_ctx, uniform), Output<T>(dev_ctx, normal)});
}
PADDLE_EXT_INSTANTIATE_PORTABLE(DrawsKernel);

struct Double {
  PADDLE_EXT_INLINE void operator()(float& out, float x) const { out = 2 * x; }
};

template <typename T, typename Context>
void GpuDoubleKernel(const Context& dev_ctx, const phi::DenseTensor& x, phi::DenseTensor* out) {
  using namespace paddle_ext;
  ForEachElement(dev_ctx, x.numel(), Double{}, Output<T>(dev_ctx, out), Input<T>(x));
}
PADDLE_EXT_INSTANTIATE_PORTABLE(GpuDoubleKernel);

template <typename T, typename Context>
void SpareDoubleKernel(const Context& dev_ctx, const phi::DenseTensor& x, phi::DenseTensor* out,
                       phi::DenseTensor* /*spare*/) {
  GpuDoubleKernel<T>(dev_ctx, x, out);
}
PADDLE_EXT_INSTANTIATE_PORTABLE(SpareDoubleKernel);

}  // namespace my_ops
"""

MORE_CUSTOM_OPS = """
using Tensors = std::vector<paddle::Tensor>;

Tensors Square(const paddle::Tensor& x) { return {x * x}; }
Tensors SquareGrad(const paddle::Tensor& x, const paddle::Tensor& g) { return {x * g + x * g}; }
Tensors SquareGradGrad(const paddle::Tensor& x, const paddle::Tensor& g, const paddle::Tensor& h) {
  return {SquareGrad(g, h)[0], SquareGrad(x, h)[0]};
}

PD_BUILD_OP(custom_square).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(Square));
PD_BUILD_GRAD_OP(custom_square)
    .Inputs({"X", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(SquareGrad));
PD_BUILD_DOUBLE_GRAD_OP(custom_square)
    .Inputs({"X", paddle::Grad("Out"), paddle::Grad(paddle::Grad("X"))})
    .Outputs({paddle::Grad("X"), paddle::Grad(paddle::Grad("Out"))})
    .SetKernelFn(PD_KERNEL(SquareGradGrad));

void Clear(paddle::Tensor& x) { std::fill_n(x.data<float>(), x.numel(), 0.0f); }

PD_BUILD_OP(custom_clear)
    .Inputs({"X"})
    .Outputs({"Out"})
    .SetInplaceMap({{"X", "Out"}})
    .SetKernelFn(PD_KERNEL(Clear));
"""

# A package may list a source that does not exist until it is built.
GENERATED_SOURCE = """add_custom_command(OUTPUT made.cc COMMAND ${CMAKE_COMMAND} -E touch made.cc)
list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/made.cc)
paddle_ext_add_ops("""


def create_package(home, pages=KERNEL_GUIDES):
    project = home / "my_ops"
    assert main(["new", str(project)]) == 0
    ops = project / "src" / "my_ops" / "ops"
    for file in [*ops.iterdir(), *(project / "tests").glob("*.py")]:
        file.unlink()
    # One file for each way of compiling, because Paddle's headers take most of a file's time.
    sources = {"portable.cc": [], "host.cc": [], "custom.cc": []}
    for block in (block for page in pages for block in blocks(page) if block.path):
        if block.language == "yaml":
            (home / block.path).write_text(block.text)
        elif "PD_BUILD_OP" in block.text:
            sources["custom.cc"] += [block.text, MORE_CUSTOM_OPS]
        elif block.language == "cpp":
            sources["portable.cc" if "_PORTABLE" in block.text else "host.cc"].append(block.text)
    sources["portable.cc"].append(MORE_KERNELS)
    for name, texts in sources.items():
        (ops / name).write_text("\n".join(texts))
    cmake = ops.with_name("CMakeLists.txt")
    cmake.write_text(cmake.read_text().replace("paddle_ext_add_ops(", GENERATED_SOURCE))
    (ops / "more.yaml").write_text(MORE_SPECS)
    return project


def philox(counter, key):
    """Philox4x32-10, in Python's integers."""
    (a, b, c, d), low = counter, 2**32 - 1
    for step in range(10):
        keys = (key + step * 0x9E3779B9) & low, ((key >> 32) + step * 0xBB67AE85) & low
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            second >> 32 ^ b ^ keys[0],
            second & low,
            first >> 32 ^ d ^ keys[1],
            first & low,
        )
    return a, b, c, d
