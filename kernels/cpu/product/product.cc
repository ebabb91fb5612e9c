#include "kernels/cpu/product/product.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <memory>
#include <new>
#include <string>
#include <type_traits>

#include "kernels/base/errors.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/parallel.h"

// Not from omp.h, which clang-tidy may lack.
extern "C" int omp_get_max_threads();      // NOLINT(readability-identifier-naming)
extern "C" void omp_set_num_threads(int);  // NOLINT(readability-identifier-naming)

namespace paddle_ext::cpu {
namespace {

using OneDnnGemm = int(char, char, int64_t, int64_t, int64_t, float, const float*, int64_t,
                       const float*, int64_t, float, float*, int64_t);

// Fortran's, which every BLAS has. The last two arguments are the lengths of the first two.
template <typename T>
using BlasGemm = void(const char*, const char*, const int*, const int*, const int*, const T*,
                      const T*, const int*, const T*, const int*, const T*, T*, const int*, size_t,
                      size_t);

// The folder of the wheel's libraries, or nothing in a process without Paddle.
std::string WheelFolder() {
  std::array<char, PATH_MAX> folder{};
  void* known = dlopen("libcommon.so", RTLD_LAZY | RTLD_NOLOAD);
  if (known == nullptr || dlinfo(known, RTLD_DI_ORIGIN, folder.data()) != 0) return "";
  return std::string(folder.data()) + "/";
}

template <typename Function>
Function* Find(std::initializer_list<const char*> libraries, const char* name) {
  for (const char* library : libraries) {
    void* loaded = dlopen((WheelFolder() + library).c_str(), RTLD_LAZY);
    void* found = loaded != nullptr ? dlsym(loaded, name) : nullptr;
    if (found != nullptr) return reinterpret_cast<Function*>(found);
  }
  return nullptr;
}

// The library of Paddle's own products. The last one is slow, but is in every wheel.
template <typename T>
BlasGemm<T>* Blas() {
  static auto* const gemm =
      Find<BlasGemm<T>>({"libmklml_intel.so", "libopenblas.so.0", "libphi_core.so", "libblas.so.3"},
                        std::is_same_v<T, float> ? "sgemm_" : "dgemm_");
  if (gemm == nullptr) Fail<std::runtime_error>("found no BLAS library among Paddle's libraries");
  return gemm;
}

// MKL keeps its fast code for Intel's CPUs. oneDNN goes by the instruction set, but has no double.
OneDnnGemm* OneDnn() {
#ifdef __x86_64__
  static auto* const gemm = __builtin_cpu_is("intel") || !__builtin_cpu_supports("avx2")
                                ? nullptr
                                : Find<OneDnnGemm>({"libdnnl.so.3"}, "dnnl_sgemm");
  return gemm;
#else
  return nullptr;
#endif
}

// A call of oneDNN costs as much as BLAS takes for this many multiplications.
constexpr double kWorthOneDnn = 2048;

// The libraries use the same OpenMP runtime as we do, whose limit belongs to the calling thread.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads) : before_(omp_get_max_threads()), changed_(threads != before_) {
    if (changed_) omp_set_num_threads(threads);
  }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit() {
    if (changed_) omp_set_num_threads(before_);
  }

 private:
  int before_;
  bool changed_;
};

// If the result has few rows or columns, oneDNN reads its operands where they lie. Stepping down
// the stored rows of a wide one then misses every cache, and with a stride of a power of two that
// halves the speed. So it is given copies of blocks that fit in the cache.
constexpr int64_t kMostThin = 512;
constexpr int64_t kBlockSide = 256;
constexpr int64_t kBlockRows = 1024;  // of the result, for a transposed `a`
constexpr int64_t kLeastShare = 64;   // rows, or a thread's columns, that repay a copy
constexpr int64_t kLine = 16;         // floats

// An odd number of cache lines spreads a column over the cache.
constexpr int64_t PaddedStride(int64_t width) {
  return (width + kLine - 1) / kLine * kLine | kLine;
}

struct alignas(64) Blocks {
  std::array<float, kBlockSide * PaddedStride(kBlockRows)> a;
  std::array<float, kBlockSide * PaddedStride(kBlockSide)> b;
};

// From a row and a column on, which count after any transposing.
Matrix<float> From(Matrix<float> matrix, int64_t row, int64_t column) {
  matrix.data += matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column;
  return matrix;
}

Matrix<float> Copy(Matrix<float> from, int64_t stored_rows, int64_t width, float* to) {
  const int64_t stride = PaddedStride(width);
  for (int64_t row = 0; row < stored_rows; ++row) {
    std::copy_n(from.data + row * from.stride, width, to + row * stride);
  }
  return {to, stride, from.transposed};
}

// A call of oneDNN.
struct FloatProduct {
  ProductSizes sizes;
  Matrix<float> a;
  Matrix<float> b;
  float* out;
  int64_t out_stride;
  float alpha;
  float beta;

  // Whether it succeeded.
  bool Run() const {
    return OneDnn()(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', sizes.rows, sizes.columns,
                    sizes.depth, alpha, a.data, a.stride, b.data, b.stride, beta, out,
                    out_stride) == 0;
  }

  // The part from `first` on, of at most these sizes. A later depth adds to the earlier ones.
  FloatProduct Part(ProductSizes first, ProductSizes most) const {
    return {{std::min(most.rows, sizes.rows - first.rows),
             std::min(most.columns, sizes.columns - first.columns),
             std::min(most.depth, sizes.depth - first.depth)},
            From(a, first.rows, first.depth),
            From(b, first.depth, first.columns),
            out + first.rows * out_stride + first.columns,
            out_stride,
            alpha,
            first.depth > 0 ? 1 : beta};
  }
};

bool IsFasterInBlocks(const FloatProduct& product, int threads) {
  const auto [rows, columns, depth] = product.sizes;
  // With AVX-512, only a wide `a` slows oneDNN down, and any other copy costs up to a fifth.
  const bool has_wide_a = product.a.transposed && rows > kMostThin;
  if (BestVectorLevel() == VectorLevel::kAvx512 && !has_wide_a) return false;
  return !product.b.transposed && columns >= kBlockSide && std::min(rows, depth) >= kLeastShare &&
         std::min(rows, columns) <= kMostThin && std::max(rows, columns) >= threads * kLeastShare;
}

bool RunInBlocks(const FloatProduct& whole) {
  static thread_local const std::unique_ptr<Blocks> blocks(new (std::nothrow) Blocks);
  if (blocks == nullptr) return false;
  const auto [rows, columns, depth] = whole.sizes;
  const int64_t most_rows = whole.a.transposed ? kBlockRows : rows;
  for (int64_t row = 0; row < rows; row += most_rows) {
    for (int64_t inner = 0; inner < depth; inner += kBlockSide) {
      FloatProduct panel = whole.Part({row, 0, inner}, {most_rows, columns, kBlockSide});
      if (panel.a.transposed) {
        panel.a = Copy(panel.a, panel.sizes.depth, panel.sizes.rows, blocks->a.data());
      }
      for (int64_t column = 0; column < columns; column += kBlockSide) {
        FloatProduct block = panel.Part({0, column, 0}, {most_rows, kBlockSide, kBlockSide});
        block.b = Copy(block.b, block.sizes.depth, block.sizes.columns, blocks->b.data());
        if (!block.Run()) return false;
      }
    }
  }
  return true;
}

// Each thread takes a share of the result's longer side.
bool RunInBlocks(const FloatProduct& whole, int threads) {
  const bool by_rows = whole.sizes.rows > whole.sizes.columns;
  const int64_t length = by_rows ? whole.sizes.rows : whole.sizes.columns;
  const int64_t share = ((length - 1) / (threads * kLine) + 1) * kLine;
  std::atomic<bool> succeeded = true;
  const auto run_share = [&](int64_t index) {
    ProductSizes first{};
    ProductSizes most = whole.sizes;
    (by_rows ? first.rows : first.columns) = index * share;
    (by_rows ? most.rows : most.columns) = share;
    if (!RunInBlocks(whole.Part(first, most))) succeeded = false;
  };
  ParallelFor(threads, (length - 1) / share + 1, run_share, DenormalMode::Current());
  return succeeded;
}

int Narrow(int64_t size) {
  if (size > INT_MAX) Fail("a matrix with ", size, " rows or columns is too large for BLAS");
  return static_cast<int>(size);
}

}  // namespace

void RequireProducts() { Blas<double>(); }

template <typename T>
void Multiply(int threads, ProductSizes sizes, Matrix<T> a, Matrix<T> b, T* out, int64_t out_stride,
              T alpha, T beta) {
  const auto [rows, columns, depth] = sizes;
  if (rows == 0 || columns == 0) return;
  if (depth == 0) {
    for (int64_t row = 0; row < rows; ++row) {
      T* const first = out + row * out_stride;
      std::transform(first, first + columns, first, [=](T x) { return beta == 0 ? 0 : beta * x; });
    }
    return;
  }
  const ThreadLimit limit(threads);
  if constexpr (std::is_same_v<T, float>) {
    const double work = static_cast<double>(rows * columns) * static_cast<double>(depth);
    if (work >= kWorthOneDnn && OneDnn() != nullptr) {
      const FloatProduct product{sizes, a, b, out, out_stride, alpha, beta};
      if (IsFasterInBlocks(product, threads) ? RunInBlocks(product, threads) : product.Run())
        return;
      Fail<std::runtime_error>("oneDNN's product failed, perhaps for lack of memory");
    }
  }
  const char a_form = a.transposed ? 'T' : 'N';
  const char b_form = b.transposed ? 'T' : 'N';
  // BLAS is column-major, so it computes the transpose: b' times a'.
  const int m = Narrow(columns);
  const int n = Narrow(rows);
  const int k = Narrow(depth);
  const std::array<int, 3> strides{Narrow(b.stride), Narrow(a.stride), Narrow(out_stride)};
  Blas<T>()(&b_form, &a_form, &m, &n, &k, &alpha, b.data, strides.data(), a.data, &strides[1],
            &beta, out, &strides[2], 1, 1);
}

template void Multiply(int, ProductSizes, Matrix<float>, Matrix<float>, float*, int64_t, float,
                       float);
template void Multiply(int, ProductSizes, Matrix<double>, Matrix<double>, double*, int64_t, double,
                       double);

}  // namespace paddle_ext::cpu
