# The whole project as for a CUDA Paddle, but on a CPU one: the emulator runs the GPU kernels, and
# stand-ins supply what only a CUDA Paddle has.
cmake_minimum_required(VERSION 3.25)
project(behind_paddle LANGUAGES CXX)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
include(${root}/cmake/PaddleExt.cmake)
add_library(paddle_ext_gpu INTERFACE)
add_library(paddle_ext_cuda INTERFACE)
target_link_libraries(paddle_ext_cuda INTERFACE simt)
add_subdirectory(${root} paddle_ext)
add_subdirectory(${root}/unittests/simt simt)
target_link_libraries(paddle_ext_gpu INTERFACE paddle_ext_gpu_emulated)
set_property(TARGET paddle_ext_runtime PROPERTY
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,paddle_ext_kernels,paddle_ext_gpu_emulated")
target_sources(paddle_ext_runtime PRIVATE gpu.cc nccl.cc)
# The CPU wheel exports some of the same functions, which can only throw.
target_link_options(paddle_ext_runtime PRIVATE LINKER:-Bsymbolic-functions)

add_library(accelerator SHARED accelerator.cc)
target_link_libraries(accelerator PRIVATE paddle)
set_target_properties(accelerator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/devices)
