# The emulator, and paddle_ext_gpu_emulated: kernels/gpu compiled against it, a stand-in for
# paddle_ext_gpu that needs no nvcc. Add kernels/ first.
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)

# A library of its own, with hidden symbols, so that the linker cannot swap any of its inline
# functions for copies that a sanitizer has instrumented.
find_package(Threads REQUIRED)
add_library(simt SHARED
  control.cc driver.cc emulator.cc fiber.cc hosts.cc memory.cc multiprocessor.cc runtime.cc scheduler.cc)
target_include_directories(simt PUBLIC ${root})
target_include_directories(simt SYSTEM PUBLIC include)
target_compile_features(simt PUBLIC cxx_std_17)
target_compile_options(simt PRIVATE -O2 -g1 -Wall -Wextra)
target_link_options(simt PRIVATE LINKER:-Bsymbolic)
target_link_libraries(simt PRIVATE Threads::Threads)
set_target_properties(simt PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# simt_add_kernels(<target> [SOURCES <file>...] [OPTIONS <compiler option>...])
#
# A static library of emulated kernels: by default, all of kernels/gpu.
function(simt_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;OPTIONS")
  if(NOT arg_SOURCES)
    include(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../kernels/sources.cmake)
    set(arg_SOURCES ${PADDLE_EXT_GPU_SOURCES})
  endif()
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${arg_SOURCES})
  set_source_files_properties(${arg_SOURCES} PROPERTIES LANGUAGE CXX)
  target_link_libraries(${target} PUBLIC simt paddle_ext_kernels)
  # CUDA code reads any array through uint4 pointers.
  target_compile_options(${target} PRIVATE
    -fno-strict-aliasing -ffp-contract=off -Wall -Wextra -Wno-unknown-pragmas ${arg_OPTIONS})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()

simt_add_kernels(paddle_ext_gpu_emulated OPTIONS -O1)
