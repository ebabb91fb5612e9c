cmake_minimum_required(VERSION 3.25)
project(probe LANGUAGES CXX)

include(../../cmake/PaddleExt.cmake)
set(specs ops.yaml dialect.yaml formulas.yaml)
set(sources kernels.cc dialect.cc gpu_ops.cc)
if(PADDLE_MAJOR GREATER 2)  # Paddle 2 has no float8
  list(APPEND specs keys.yaml)
  list(APPEND sources keys.cc)
endif()
paddle_ext_add_ops(probe SPECS ${specs} SOURCES ${sources})
# Paddle's headers take most of each file's time.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP kernels)
