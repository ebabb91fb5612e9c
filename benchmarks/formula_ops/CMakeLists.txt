cmake_minimum_required(VERSION 3.25)
project(formula_ops LANGUAGES CXX)

include(../../cmake/PaddleExt.cmake)
paddle_ext_add_ops(bench SPECS ops.yaml)
