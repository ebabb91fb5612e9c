cmake_minimum_required(VERSION 3.25)
project(paddle_ext LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(cmake/PaddleExt.cmake)
add_subdirectory(kernels)

# PIR and process groups are units of their own: not every Paddle wheel ships their headers.
add_library(runtime_pir OBJECT runtime/pir_op.cc)
add_library(runtime_process_group OBJECT runtime/gloo_network.cc runtime/process_group.cc)
foreach(unit runtime_pir runtime_process_group)
  target_link_libraries(${unit} PRIVATE paddle)
  set_target_properties(${unit} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endforeach()

# What every op library shares, ours and other people's.
add_library(paddle_ext_runtime SHARED
  runtime/call.cc
  runtime/guard.cc
  runtime/library.cc
  runtime/meta.cc
  runtime/old_ir.cc
  runtime/tensors.cc
  runtime/warn.cc)
target_link_libraries(paddle_ext_runtime PRIVATE
  paddle runtime_pir runtime_process_group paddle_ext_kernels ${CMAKE_DL_LIBS})
target_link_options(paddle_ext_runtime PRIVATE -Wl,--no-undefined -Wl,--allow-shlib-undefined)

add_library(_native MODULE
  runtime/python/arguments.cc
  runtime/python/collectives.cc
  runtime/python/eager.cc
  runtime/python/interrupt.cc
  runtime/python/module.cc
  runtime/python/static_graph.cc)
set_target_properties(_native PROPERTIES PREFIX "")
target_include_directories(_native SYSTEM PRIVATE ${PADDLE_EXT_PYTHON_INCLUDE})
target_link_libraries(_native PRIVATE paddle paddle_ext_runtime)

paddle_ext_add_ops(ext
  SPECS ops.yaml
  SOURCES
    infermeta/collectives.cc
    infermeta/lamb.cc
    ops/broadcast_parameters.cc
    ops/buffer_tail.cc
    ops/collectives.cc
    ops/flat_buffer.cc
    ops/lamb.cc
    ops/lamb_init.cc
    ops/lamb_state.cc
    ops/lamb_topology.cc)
target_link_libraries(ext_ops PRIVATE paddle_ext_kernels)
