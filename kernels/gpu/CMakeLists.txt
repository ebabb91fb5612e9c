# The CUDA kernels, as the static library paddle_ext_gpu. Add kernels/ first. It needs no Paddle.
set(PADDLE_EXT_GPUS "$ENV{CUDAARCHS}" CACHE STRING
  "Architectures such as 80;90, or all. Empty: this machine's GPUs, or all if it has none")

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(FATAL_ERROR "paddle_ext needs CUDA 11.8 or newer, but ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Name another nvcc in CUDACXX.")
endif()
find_package(CUDAToolkit REQUIRED)
find_package(Threads REQUIRED)

# The last also leaves PTX, which the driver compiles for any later GPU.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  set(architectures 75-real 80-real 86-real 89-real 90)
else()
  set(architectures 75-real 80-real 86-real 89-real 90-real 100-real 120)
endif()
if(PADDLE_EXT_GPUS STREQUAL "" AND CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
  string(REPLACE "-real" "" architectures "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
elseif(NOT PADDLE_EXT_GPUS MATCHES "^(all)?$")
  set(architectures ${PADDLE_EXT_GPUS})
endif()
foreach(architecture IN LISTS architectures)
  if(architecture MATCHES "^[0-9]+" AND CMAKE_MATCH_0 LESS 75)
    message(FATAL_ERROR "paddle_ext needs a GPU of sm_75 or newer, got sm_${CMAKE_MATCH_0}. "
      "Set PADDLE_EXT_GPU=0 to build only the CPU kernels.")
  endif()
endforeach()
message(STATUS "paddle_ext: CUDA architectures ${architectures}")

include(sources.cmake)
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
