# The kernels behind NumPy arrays, with no Paddle.
cmake_minimum_required(VERSION 3.25)
project(kernel_module LANGUAGES CXX)

add_subdirectory(../../kernels kernels)

# Optimised as a user's package is.
add_library(general_loops STATIC general_loops.cc)
target_compile_options(general_loops PRIVATE -O2 -Wall -Wextra)
target_link_libraries(general_loops PUBLIC paddle_ext_kernels)
set_target_properties(general_loops PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_executable(fingerprint fingerprint.cc)
target_link_libraries(fingerprint PRIVATE general_loops)

if(NOT CMAKE_CROSSCOMPILING)
  add_library(kernel_module MODULE module.cc)
  set_target_properties(kernel_module PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_include_directories(kernel_module SYSTEM PRIVATE ${BINDING_INCLUDES})
  target_link_libraries(kernel_module PRIVATE general_loops)
endif()
