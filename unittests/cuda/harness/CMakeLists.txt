# kernels/gpu as the Python module `harness`, with no Paddle. Each build of it is a target, and lands
# in a folder of that name.
cmake_minimum_required(VERSION 3.25)
project(harness LANGUAGES CXX)

option(ON_GPU "Build the target gpu with nvcc, instead of the emulated ones")
option(REFUSE_SPILLS "Fail if a kernel uses local memory")
set(MUTANTS "" CACHE FILEPATH "A script that calls add_mutant")

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
add_subdirectory(${root}/kernels kernels)

add_library(bindings OBJECT collectives.cc lamb.cc module.cc)
target_include_directories(bindings SYSTEM PRIVATE ${BINDING_INCLUDES})
target_link_libraries(bindings PRIVATE paddle_ext_kernels)
set_target_properties(bindings PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

function(add_harness name)
  add_library(${name} MODULE EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE bindings ${ARGN})
  set_target_properties(${name} PROPERTIES
    PREFIX "" OUTPUT_NAME harness LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/out/${name})
endfunction()

if(ON_GPU)
  enable_language(CUDA)
  add_subdirectory(${root}/kernels/gpu kernels_gpu)
  target_sources(paddle_ext_gpu PRIVATE device.cu)
  # Lines for compute-sanitizer's reports.
  target_compile_options(paddle_ext_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
  if(REFUSE_SPILLS)
    target_compile_options(paddle_ext_gpu PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage;--Werror=all-warnings>")
  endif()
  add_harness(gpu paddle_ext_gpu)
  return()
endif()

add_subdirectory(${root}/unittests/simt simt)
target_sources(bindings PRIVATE emulator.cc)
target_compile_definitions(bindings PRIVATE EMULATED)
simt_add_kernels(device SOURCES device.cu)

set(plain_options -O1)
set(address_options -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
# ThreadSanitizer keeps only 256 threads apart, so its blocks are smaller.
set(thread_options -O1 -g1 -fsanitize=thread -DPADDLE_EXT_BLOCK_THREADS=32)
set(address_runtime -fsanitize=address,undefined)
set(thread_runtime -fsanitize=thread)

foreach(build plain address thread)
  simt_add_kernels(${build}_kernels OPTIONS ${${build}_options})
  add_harness(${build} device ${build}_kernels ${${build}_runtime})
endforeach()

# ThreadSanitizer's instrumentation, with hooks that count bytes in place of its runtime.
add_library(traffic_hooks OBJECT traffic.cc)
target_link_libraries(traffic_hooks PRIVATE simt)
set_target_properties(traffic_hooks PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_harness(traffic traffic_hooks device thread_kernels)

# A build in which `source`, compiled with the headers under `folder`, replaces the original.
function(add_mutant name build folder source)
  simt_add_kernels(${name}_kernels SOURCES ${folder}/${source} OPTIONS ${${build}_options})
  target_include_directories(${name}_kernels BEFORE PRIVATE ${folder})
  add_harness(${name} device "$<LINK_LIBRARY:WHOLE_ARCHIVE,${name}_kernels>" ${build}_kernels
    ${${build}_runtime})
endfunction()

if(MUTANTS)
  include(${MUTANTS})
endif()
