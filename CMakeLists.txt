cmake_minimum_required(VERSION 3.25)
project(paddle_ext LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(cmake/PaddleExt.cmake)
add_subdirectory(kernels)

# What every op library shares, ours and other people's.
add_library(paddle_ext_runtime SHARED
  runtime/op/attributes.cc
  runtime/op/call.cc
  runtime/distributed/background.cc
  runtime/distributed/caller.cc
  runtime/device/cpu_device.cc
  runtime/op/formula_run.cc
  runtime/op/formula_shapes.cc
  runtime/op/guard.cc
  runtime/op/kernel_checks.cc
  runtime/op/memory_watch.cc
  runtime/op/registry.cc
  runtime/op/meta.cc
  runtime/op/old_ir_registry.cc
  runtime/device/places.cc
  runtime/device/portable.cc
  runtime/distributed/process_group.cc
  runtime/op/rules.cc
  runtime/op/sizes.cc
  runtime/device/tensors.cc
  runtime/op/from_python.cc)
target_link_libraries(paddle_ext_runtime PRIVATE paddle paddle_ext_kernels ${CMAKE_DL_LIBS})
# It carries all of kernels/ for the ops to call. With a copy in each library, a kernel could be
# launched through another CUDA runtime than the hidden one that it was registered with.
set_target_properties(paddle_ext_runtime PROPERTIES
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,paddle_ext_kernels,paddle_ext_gpu")
target_link_options(paddle_ext_runtime PRIVATE -Wl,--no-undefined -Wl,--allow-shlib-undefined)

add_library(_native MODULE
  runtime/python/arguments.cc
  runtime/python/devices.cc
  runtime/python/eager.cc
  runtime/python/grad_node.cc
  runtime/python/gradients.cc
  runtime/python/interrupt.cc
  runtime/python/module.cc
  runtime/python/old_ir.cc
  runtime/python/layouts.cc)
set_target_properties(_native PROPERTIES PREFIX "")
target_include_directories(_native SYSTEM PRIVATE ${PADDLE_EXT_PYTHON_INCLUDE})
target_link_libraries(_native PRIVATE paddle paddle_ext_runtime ${CMAKE_DL_LIBS})

if(PADDLE_MAJOR EQUAL 2)
  target_sources(paddle_ext_runtime PRIVATE runtime/paddle2/no_gloo.cc)
  target_sources(_native PRIVATE runtime/paddle2/no_pir.cc)
else()
  target_sources(paddle_ext_runtime PRIVATE
    runtime/distributed/gloo_network.cc
    runtime/device/host_allocator.cc
    runtime/pir/in_order.cc
    runtime/pir/op.cc
    runtime/pir/symbolic_shapes.cc
    runtime/abi/redirect.cc)
  target_sources(_native PRIVATE runtime/python/pir.cc)
endif()

if(PADDLE_EXT_WITH_GPU)
  # A project that includes this one may bring its own, as the tests do with their emulator.
  if(NOT TARGET paddle_ext_gpu)
    paddle_ext_enable_cuda()
    add_subdirectory(kernels/gpu)
    target_sources(paddle_ext_runtime PRIVATE runtime/gpu/place.cc)
    target_link_libraries(paddle_ext_runtime PRIVATE CUDA::cudart_static)
    # Or Paddle's own CUDA runtime, which may be of another version, could stand in for ours.
    target_link_options(paddle_ext_runtime PRIVATE LINKER:--exclude-libs,libcudart_static.a)
  endif()
  target_sources(paddle_ext_runtime PRIVATE
    runtime/gpu/gpu_device.cc runtime/gpu/host_inputs.cc runtime/gpu/nccl.cc)
  target_link_libraries(paddle_ext_runtime PRIVATE paddle_ext_gpu)
endif()

set(op_sources
  infermeta/attention.cc
  infermeta/collectives.cc
  infermeta/cross_entropy.cc
  infermeta/layer_weights.cc
  infermeta/norms.cc
  infermeta/optim.cc
  ops/accumulate_gradient.cc
  ops/accumulate_parts.cc
  ops/attention.cc
  ops/collectives.cc
  ops/cross_entropy.cc
  ops/dropout.cc
  ops/layer_weights.cc
  ops/norms.cc
  ops/optim/broadcast_parameters.cc
  ops/optim/buffer_tail.cc
  ops/optim/flat_buffer.cc
  ops/optim/init.cc
  ops/optim/update.cc
  ops/optim/state.cc
  ops/optim/step.cc
  ops/optim/topology.cc
  ops/product.cc
  ops/recompute.cc
  ops/rotary.cc
  ops/writes.cc)
paddle_ext_add_ops(ext SPECS ops.yaml SOURCES ${op_sources})
# Not for users' packages, whose kernels may read errno or the floating-point flags.
include(kernels/base/loops.cmake)
target_compile_options(ext_ops PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${PADDLE_EXT_LOOP_FLAGS}>")

# Most of a file's time goes into Paddle's headers and pybind11, so files are compiled together.
option(PADDLE_EXT_UNITY "Compile several files at once" ON)
set_target_properties(paddle_ext_runtime _native ext_ops PROPERTIES
  UNITY_BUILD ${PADDLE_EXT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(runtime/device/tensors.cc runtime/distributed/gloo_network.cc
  runtime/pir/op.cc runtime/pir/symbolic_shapes.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(${op_sources} PROPERTIES UNITY_GROUP written)
