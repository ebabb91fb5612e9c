"""A package with the files of the guides on kernels, and an op that shows each kind of draw."""

from paddle_ext_codegen.cli import main
from support.manual import KERNEL_GUIDES, blocks

DRAWS_SPEC = """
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
"""

DRAWS_KERNEL = """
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

}  // namespace my_ops
"""


def create_package(home, pages=KERNEL_GUIDES):
    project = home / "my_ops"
    assert main(["new", str(project)]) == 0
    ops = project / "src" / "my_ops" / "ops"
    for file in [*ops.iterdir(), *(project / "tests").glob("*.py")]:
        file.unlink()
    for page in pages:
        for block in blocks(page):
            if block.path and block.language in ("yaml", "cpp"):
                (home / block.path).write_text(block.text)
    (ops / "draws.yaml").write_text(DRAWS_SPEC)
    (ops / "draws.cc").write_text(DRAWS_KERNEL)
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
