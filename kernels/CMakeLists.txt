# The arithmetic, on raw pointers. It needs no Paddle, so other projects can add this folder alone.
include(sources.cmake)
add_library(paddle_ext_kernels STATIC ${PADDLE_EXT_CPU_SOURCES})
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH root)
target_include_directories(paddle_ext_kernels PUBLIC ${root})
target_link_libraries(paddle_ext_kernels PUBLIC ${CMAKE_DL_LIBS})
include(base/loops.cmake)
target_compile_options(paddle_ext_kernels PRIVATE -fopenmp
  PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${PADDLE_EXT_LOOP_FLAGS}>")

# OpenMP workers spin for a while after a parallel region, so a second pool would fight the first
# for the cores. Share the runtime of Paddle's matrix library where it has one.
if(PADDLE_OPENMP_RUNTIME)
  target_link_libraries(paddle_ext_kernels PUBLIC ${PADDLE_OPENMP_RUNTIME})
else()
  target_link_options(paddle_ext_kernels PUBLIC -fopenmp)
endif()

# -O3 would copy its loops for every option, and gain nothing.
set_source_files_properties(cpu/norm/loops.cc PROPERTIES COMPILE_OPTIONS -O2)
# Once a file has grown by 40%, GCC stops inlining, and even a vector's load becomes a call.
set_source_files_properties(cpu/optim/loops.cc PROPERTIES COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=1000;--param=large-function-growth=2000>")

paddle_ext_add_for_each_level(paddle_ext_kernels ${PADDLE_EXT_LEVEL_SOURCES})

foreach(target IN ITEMS paddle_ext_kernels ${level_targets})
  # No fused multiply-add: results must not depend on the vector level.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)
  target_compile_features(${target} PUBLIC cxx_std_17)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endforeach()
