# What a source needs for the compiler to vectorise the loops of loops.h. With no fused
# multiply-add, results do not depend on the vector level. The other flags change no value.
set(PADDLE_EXT_LOOP_FLAGS -ffp-contract=off -ftree-vectorize -fno-math-errno -fno-trapping-math)

# paddle_ext_add_for_each_level(<target> <source>...)
#
# Adds sources that use kernels/cpu/lanes.h to a target, compiled once for each vector level, by the
# targets <target>_<level>. Their names are left in `level_targets`.
function(paddle_ext_add_for_each_level target)
  set(levels baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND levels avx2 avx512)
  endif()
  set(avx2_flags -mavx2 -mf16c)
  set(avx512_flags -mavx512f)
  cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../..)
  foreach(level IN LISTS levels)
    set(objects ${target}_${level})
    add_library(${objects} OBJECT ${ARGN})
    target_include_directories(${objects} PRIVATE ${root})
    target_compile_definitions(${objects} PRIVATE PADDLE_EXT_VECTOR_LEVEL=${level})
    target_compile_options(${objects} PRIVATE ${${level}_flags} -ffp-contract=off -fno-math-errno)
    target_compile_features(${objects} PRIVATE cxx_std_17)
    set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
  list(TRANSFORM levels PREPEND ${target}_)
  set(level_targets ${levels} PARENT_SCOPE)
endfunction()
