# The CUDA kernels, as the static library paddle_ext_gpu. Add kernels/ first. It needs no Paddle.
include(../../cmake/PaddleExtCuda.cmake)
find_package(Threads REQUIRED)

include(../sources.cmake)
add_library(paddle_ext_gpu STATIC ${PADDLE_EXT_GPU_SOURCES})
target_link_libraries(paddle_ext_gpu PUBLIC paddle_ext_kernels PRIVATE CUDA::cudart_static Threads::Threads)
set_target_properties(paddle_ext_gpu PROPERTIES
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY None
  CUDA_STANDARD 17
  POSITION_INDEPENDENT_CODE ON)
# No fused multiply-add: a result must not depend on whether its tensor allowed wide loads.
target_compile_options(paddle_ext_gpu PRIVATE -O3
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
