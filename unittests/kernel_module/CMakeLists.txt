# The kernels behind NumPy arrays, with no Paddle.
cmake_minimum_required(VERSION 3.25)
project(kernel_module LANGUAGES CXX)

add_subdirectory(../../kernels kernels)

add_executable(fingerprint fingerprint.cc)
target_link_libraries(fingerprint PRIVATE paddle_ext_kernels)

if(NOT CMAKE_CROSSCOMPILING)
  add_library(kernel_module MODULE module.cc)
  set_target_properties(kernel_module PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_include_directories(kernel_module SYSTEM PRIVATE ${BINDING_INCLUDES})
  target_link_libraries(kernel_module PRIVATE paddle_ext_kernels)
endif()
