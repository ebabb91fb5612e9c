#include "kernels/cpu/product/product.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <climits>
#include <string>
#include <type_traits>

#include "kernels/base/errors.h"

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
  const char a_form = a.transposed ? 'T' : 'N';
  const char b_form = b.transposed ? 'T' : 'N';
  if constexpr (std::is_same_v<T, float>) {
    const double work = static_cast<double>(rows * columns) * static_cast<double>(depth);
    if (auto* const gemm = work < kWorthOneDnn ? nullptr : OneDnn()) {
      const int status = gemm(a_form, b_form, rows, columns, depth, alpha, a.data, a.stride, b.data,
                              b.stride, beta, out, out_stride);
      if (status != 0) Fail<std::runtime_error>("oneDNN's product failed with status ", status);
      return;
    }
  }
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
