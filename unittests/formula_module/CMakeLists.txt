# The CPU kernels of the formulas in the folder GENERATED, with no Paddle.
cmake_minimum_required(VERSION 3.25)
project(formula_module LANGUAGES CXX)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${root}/cmake/PaddleExtFormulas.cmake)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-O2 -Wall -Wextra -Werror)

set(kernels formula/plan.cc cpu/formula/run.cc cpu/machine.cc cpu/parallel.cc)
list(TRANSFORM kernels PREPEND ${root}/kernels/)
add_library(formulas MODULE on_cpu.cc ${kernels})
target_include_directories(formulas PRIVATE ${root})
target_compile_options(formulas PRIVATE -fopenmp)
target_link_options(formulas PRIVATE -fopenmp)
add_library(conversions STATIC ${root}/kernels/cpu/convert.cc)
target_include_directories(conversions PRIVATE ${root})
set_target_properties(conversions PROPERTIES POSITION_INDEPENDENT_CODE ON)
paddle_ext_add_for_each_level(conversions ${root}/kernels/cpu/loops.cc)
target_link_libraries(formulas PRIVATE conversions)

add_custom_target(formulas_sources)
paddle_ext_add_formulas(formulas ${GENERATED})
