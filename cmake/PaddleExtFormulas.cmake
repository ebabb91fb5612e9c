# Builds the kernels that are generated for ops with `compute`. It needs no Paddle.
include(${CMAKE_CURRENT_LIST_DIR}/../kernels/base/loops.cmake)

# paddle_ext_find_formulas(<variable> <yaml>...)
#
# Whether any spec may have the key. A false alarm only compiles a few empty files.
function(paddle_ext_find_formulas variable)
  set(${variable} OFF PARENT_SCOPE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(spec IN LISTS ARGN)
    file(STRINGS ${spec} keys REGEX "compute[\"']?[ \t]*:" LIMIT_COUNT 1)
    if(NOT keys STREQUAL "")
      set(${variable} ON PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# paddle_ext_add_formulas(<target> <the folder named generated>)
function(paddle_ext_add_formulas target folder)
  cmake_path(GET folder PARENT_PATH parent)
  paddle_ext_add_for_each_level(${target} ${folder}/formulas_cpu.cc)
  # Once a file has grown by 40%, GCC stops inlining, and even a vector's load becomes a call. And
  # only its first scheduler interleaves the work on several registers.
  set(tuning --param=inline-unit-growth=1000 --param=large-function-growth=2000
    -fschedule-insns -fsched-pressure)
  foreach(level IN LISTS level_targets)
    target_include_directories(${level} PRIVATE ${parent})
    target_compile_options(${level} PRIVATE -fvisibility-inlines-hidden
      "$<$<CXX_COMPILER_ID:GNU>:${tuning}>")
    add_dependencies(${level} ${target}_sources)
  endforeach()
  if(TARGET ${target}_avx2)
    target_compile_options(${target}_avx2 PRIVATE -mfma)
  endif()
  if(PADDLE_EXT_WITH_GPU)
    target_sources(${target} PRIVATE ${folder}/formulas_gpu.cu)
    set_source_files_properties(${folder}/formulas_gpu.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
      # With fused multiply-add, two passes could round one value differently.
      COMPILE_OPTIONS --fmad=false)
    if(NOT CMAKE_CUDA_COMPILER_LOADED)  # then paddle_ext_cuda is the tests' emulator
      set_source_files_properties(${folder}/formulas_gpu.cu PROPERTIES LANGUAGE CXX
        COMPILE_OPTIONS "-O1;-ffp-contract=off;-fno-strict-aliasing;-Wno-unknown-pragmas")
    endif()
  endif()
endfunction()
