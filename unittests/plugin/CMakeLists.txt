cmake_minimum_required(VERSION 3.25)
project(probe LANGUAGES CXX)

include(../../cmake/PaddleExt.cmake)
paddle_ext_add_ops(probe SPECS ops.yaml dialect.yaml SOURCES kernels.cc dialect.cc gpu_ops.cc)
