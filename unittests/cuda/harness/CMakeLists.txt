# kernels/gpu as the Python module `harness`, with no Paddle. Each build of it is a target, and lands
# in a folder of that name.
cmake_minimum_required(VERSION 3.25)
project(harness LANGUAGES CXX)

option(WITH_NVCC "Add the target gpu to the emulated ones")
option(REFUSE_SPILLS "Fail if a kernel uses local memory")
set(MUTANTS "" CACHE FILEPATH "A script that calls add_variant for the planted bugs")
set(SWEEP "" CACHE FILEPATH "One that calls it for other launch shapes")

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
add_subdirectory(${root}/kernels kernels)

add_library(bindings OBJECT collectives.cc module.cc optim.cc)
add_library(emulator_bindings OBJECT emulator.cc)
foreach(target bindings emulator_bindings)
  target_include_directories(${target} SYSTEM PRIVATE ${BINDING_INCLUDES})
  target_link_libraries(${target} PRIVATE paddle_ext_kernels)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endforeach()

function(add_harness name)
  add_library(${name} MODULE EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE bindings ${ARGN})
  set_target_properties(${name} PROPERTIES
    PREFIX "" OUTPUT_NAME harness LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/out/${name})
endfunction()

# support/gpu_build.py has generated the sets of formulas, `named`, `all` and `timed`.
function(link_formulas name set kernels)
  target_include_directories(${name}_formulas PRIVATE ${CMAKE_BINARY_DIR}/formulas/${set})
  target_link_libraries(${name}_formulas PRIVATE ${kernels})
  target_link_libraries(${name} PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,${name}_formulas>")
endfunction()

if(WITH_NVCC)
  include(${root}/cmake/PaddleExtCuda.cmake)  # in this scope too, for the variants
  add_subdirectory(${root}/kernels/gpu kernels_gpu)
  target_sources(paddle_ext_gpu PRIVATE device.cu general_loops.cu)
  # Lines for compute-sanitizer's reports.
  target_compile_options(paddle_ext_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
  if(REFUSE_SPILLS)
    target_compile_options(paddle_ext_gpu PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage;--Werror=all-warnings>")
  endif()
  add_harness(gpu paddle_ext_gpu)
  # A copy, since for the emulator this folder compiles formulas.cu itself as C++.
  configure_file(formulas.cu gpu_formulas.cu COPYONLY)
  add_library(gpu_formulas STATIC EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/gpu_formulas.cu)
  foreach(property COMPILE_OPTIONS CUDA_ARCHITECTURES CUDA_RUNTIME_LIBRARY CUDA_STANDARD
      POSITION_INDEPENDENT_CODE)
    get_target_property(value paddle_ext_gpu ${property})
    set_property(TARGET gpu_formulas PROPERTY ${property} ${value})
  endforeach()
  if(REFUSE_SPILLS)  # CUDA's sin and cos use local memory, and each architecture takes long
    set_property(TARGET gpu_formulas PROPERTY CUDA_ARCHITECTURES 90-real)
    link_formulas(gpu named paddle_ext_gpu)
  else()
    link_formulas(gpu all paddle_ext_gpu)
  endif()
endif()

add_subdirectory(${root}/unittests/simt simt)
simt_add_kernels(device SOURCES device.cu)
set(emulated emulator_bindings device)

set(plain_options -O1)
set(address_options -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
# ThreadSanitizer keeps only 256 threads apart, so its blocks are smaller. It would take the
# lazy allocation of shared memory for a write by whichever thread came first.
set(thread_options -O1 -g1 -fsanitize=thread -DPADDLE_EXT_MOST_THREADS=64 -ftls-model=initial-exec)
set(address_runtime -fsanitize=address,undefined)
set(thread_runtime -fsanitize=thread)

include(${root}/kernels/sources.cmake)
foreach(build plain address thread)
  simt_add_kernels(${build}_kernels
    SOURCES ${PADDLE_EXT_GPU_SOURCES} general_loops.cu OPTIONS ${${build}_options})
  add_harness(${build} ${emulated} ${build}_kernels ${${build}_runtime})
  simt_add_kernels(${build}_formulas SOURCES formulas.cu OPTIONS ${${build}_options} -O0)
endforeach()
link_formulas(plain all plain_kernels)
link_formulas(address named address_kernels)
link_formulas(thread named thread_kernels)

# ThreadSanitizer's instrumentation, with hooks that count bytes in place of its runtime.
add_library(traffic_hooks OBJECT traffic.cc)
# Inlined, or the linker could pick instrumented copies of std::vector for the hooks.
target_compile_options(traffic_hooks PRIVATE -O2)
set_target_properties(traffic_hooks PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_harness(traffic traffic_hooks ${emulated} thread_kernels)

# add_variant(<name> <build> <folder> <source>...)
#
# That build, with the sources compiled again, and the headers under `folder` ahead of the tree's.
function(add_variant name build folder)
  if(build STREQUAL gpu)
    add_library(${name}_kernels STATIC EXCLUDE_FROM_ALL ${ARGN})
    foreach(property COMPILE_OPTIONS CUDA_ARCHITECTURES CUDA_RUNTIME_LIBRARY CUDA_STANDARD
        LINK_LIBRARIES POSITION_INDEPENDENT_CODE)
      get_target_property(value paddle_ext_gpu ${property})
      set_property(TARGET ${name}_kernels PROPERTY ${property} ${value})
    endforeach()
    set(others paddle_ext_gpu)
  else()
    simt_add_kernels(${name}_kernels SOURCES ${ARGN} OPTIONS ${${build}_options})
    set(others ${emulated} ${build}_kernels ${${build}_runtime})
  endif()
  target_include_directories(${name}_kernels BEFORE PRIVATE ${folder} ${CMAKE_BINARY_DIR}/formulas/timed)
  add_harness(${name} "$<LINK_LIBRARY:WHOLE_ARCHIVE,${name}_kernels>" ${others})
endfunction()

foreach(script ${MUTANTS} ${SWEEP})
  include(${script})
endforeach()
