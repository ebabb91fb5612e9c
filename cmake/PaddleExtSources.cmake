# What two kinds of hand-written source need. The builder configures before every build, so an edit
# that changes a file's kind is seen.

# There are none in a source that the build has yet to generate.
function(paddle_ext_find_lines result source pattern)
  set(lines "")
  if(EXISTS ${source})
    file(STRINGS ${source} lines REGEX "${pattern}")
  endif()
  set(${result} "${lines}" PARENT_SCOPE)
endfunction()

# A .cc file with PADDLE_EXT_INSTANTIATE_PORTABLE serves both devices, so a build with GPU kernels
# compiles it a second time, as CUDA.
function(paddle_ext_add_portable_sources target)
  include(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../kernels/base/loops.cmake)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    paddle_ext_find_lines(uses ${source} "^[ \t]*PADDLE_EXT_INSTANTIATE_PORTABLE")
    if(NOT uses OR source MATCHES "\\.cu$")
      continue()
    endif()
    set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS ${PADDLE_EXT_LOOP_FLAGS})
    if(PADDLE_EXT_WITH_GPU)
      cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE name)
      set(second ${CMAKE_CURRENT_BINARY_DIR}/portable/${name}.cu)
      file(CONFIGURE OUTPUT ${second} CONTENT "#define PADDLE_EXT_GPU_PASS\n#include \"@source@\"\n" @ONLY)
      target_sources(${target} PRIVATE ${second})
      if(NOT CMAKE_CUDA_COMPILER_LOADED)  # as on the emulator of the tests
        set_property(SOURCE ${second} PROPERTY LANGUAGE CXX)
      endif()
    endif()
  endforeach()
endfunction()

# Once a source has PD_BUILD_OP, all those that know nothing of paddle_ext get the settings that
# paddle.utils.cpp_extension would give them.
function(paddle_ext_add_custom_op_sources)
  set(foreign "")
  set(found "")
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    paddle_ext_find_lines(ours ${source} "PADDLE_EXT_INSTANTIATE|include \"generated/")
    paddle_ext_find_lines(ops ${source} "PD_BUILD_[A-Z_]*OP")
    list(APPEND found ${ops})
    if(ops OR NOT ours)
      list(APPEND foreign ${source})
    endif()
  endforeach()
  if(NOT found)
    return()
  endif()
  set(compat ${PADDLE_ROOT}/include/paddle/phi/api/include/compat)
  set_property(SOURCE ${foreign} APPEND PROPERTY INCLUDE_DIRECTORIES
    ${compat} ${compat}/torch/csrc/api/include)
  # Or paddle/extension.h brings in pybind11, which is slow to compile and leaves symbols undefined.
  set_property(SOURCE ${foreign} APPEND PROPERTY COMPILE_DEFINITIONS PADDLE_NO_PYTHON)
  set_property(SOURCE ${foreign} APPEND PROPERTY COMPILE_OPTIONS -w)
  if(PADDLE_EXT_WITH_GPU AND CMAKE_CUDA_COMPILER_LOADED)
    set_property(SOURCE ${foreign} APPEND PROPERTY COMPILE_DEFINITIONS PADDLE_WITH_CUDA EIGEN_USE_GPU)
  endif()
endfunction()
