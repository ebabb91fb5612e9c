# Enables CUDA, and sets `architectures` to those to build for. It needs no Paddle.
set(PADDLE_EXT_GPUS "$ENV{CUDAARCHS}" CACHE STRING
  "Architectures such as 80;90, or all. Empty: this machine's GPUs, or all if it has none")

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(FATAL_ERROR "paddle_ext needs CUDA 11.8 or newer, but ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Name another nvcc in CUDACXX.")
endif()
find_package(CUDAToolkit REQUIRED)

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
