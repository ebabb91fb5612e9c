# Builds op libraries against an installed Paddle. codegen/builder/cmake.py passes:
#   PADDLE_ROOT            the folder of the `paddle` package
#   PADDLE_MAJOR           2 or 3
#   PADDLE_EXT_WITH_GPU    whether to build the GPU kernels
#   PADDLE_EXT_PYTHON      the interpreter that runs the generator
#   PADDLE_EXT_GENERATOR   the generator's package folder
#   PADDLE_EXT_GENERATOR_FILES   the files in it that decide the generated code
#   PADDLE_EXT_RUNTIME     (for other projects) the folder of paddle_ext's own build
include_guard(GLOBAL)

foreach(setting PADDLE_ROOT PADDLE_MAJOR PADDLE_EXT_PYTHON PADDLE_EXT_GENERATOR)
  if(NOT ${setting})
    message(FATAL_ERROR "${setting} is not set. Build with `paddle-ext build`, which sets it.")
  endif()
endforeach()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/out)
# Paddle's libraries are already loaded when ours are, so the binaries name no path of this machine.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

if(EXISTS ${PADDLE_ROOT}/libs/libiomp5.so)
  set(PADDLE_OPENMP_RUNTIME ${PADDLE_ROOT}/libs/libiomp5.so)
endif()

# Code that includes Paddle's headers must keep default visibility: the singletons in their inline
# functions have to resolve to Paddle's copies.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH PADDLE_EXT_SOURCES)
add_library(paddle INTERFACE)
target_include_directories(paddle INTERFACE ${PADDLE_EXT_SOURCES})
target_include_directories(paddle SYSTEM INTERFACE
  ${PADDLE_ROOT}/include ${PADDLE_ROOT}/include/third_party ${PADDLE_EXT_SOURCES}/runtime/compat)
if(PADDLE_MAJOR EQUAL 2)
  target_compile_definitions(paddle INTERFACE PADDLE_EXT_PADDLE2)
endif()
if(PADDLE_EXT_WITH_GPU)
  target_compile_definitions(paddle INTERFACE PADDLE_EXT_WITH_GPU)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/PaddleExtFormulas.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/PaddleExtLibraries.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/PaddleExtSources.cmake)
paddle_ext_find_libraries(paddle_libraries ${PADDLE_ROOT})
# As options, so that they come first: without GCC's unique symbols, the first definition wins.
target_link_options(paddle INTERFACE -Wl,--no-as-needed ${paddle_libraries})
target_compile_options(paddle INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall>)

# Defines paddle_ext_cuda, which is what a .cu file of an op library needs.
macro(paddle_ext_enable_cuda)
  include(${PADDLE_EXT_SOURCES}/cmake/PaddleExtCuda.cmake)
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  add_library(paddle_ext_cuda INTERFACE)
  # Without cuda.h's version, Paddle's float16.h defines the operators that CUDA 8 lacked.
  target_compile_options(paddle_ext_cuda INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--pre-include=cuda.h>")
  target_link_libraries(paddle_ext_cuda INTERFACE CUDA::cudart_static)
  # Or Paddle's own CUDA runtime, which may be of another version, could stand in for this one.
  target_link_options(paddle_ext_cuda INTERFACE LINKER:--exclude-libs,libcudart_static.a)
endmacro()

if(PADDLE_EXT_RUNTIME)
  add_library(paddle_ext_runtime SHARED IMPORTED)
  set_target_properties(paddle_ext_runtime PROPERTIES
    IMPORTED_LOCATION ${PADDLE_EXT_RUNTIME}/libpaddle_ext_runtime.so)
  # The tests bring their own, which is an emulator.
  if(PADDLE_EXT_WITH_GPU AND NOT TARGET paddle_ext_cuda)
    paddle_ext_enable_cuda()
  endif()
endif()

# paddle_ext_add_ops(<prefix> SPECS <yaml>... SOURCES <file>...)
#
# Generates the ops of the specs and builds them with their kernels and InferMeta rules. The target
# <prefix>_ops puts lib<prefix>_ops.so and the Python module _<prefix>_ops.py in the output folder.
# A .cu file is left out unless the build has GPU kernels.
function(paddle_ext_add_ops prefix)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SPECS;SOURCES")
  set(target ${prefix}_ops)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}/generated)
  set(generated ops.h infer_meta.h infer_meta.cc op_defs.cc pir_ops.h pir_ops.cc ops.py)
  list(TRANSFORM generated PREPEND ${folder}/)
  set(specs "")
  foreach(spec IN LISTS arg_SPECS)
    cmake_path(ABSOLUTE_PATH spec)
    list(APPEND specs ${spec})
  endforeach()
  if(NOT specs)  # all of its ops come from PD_BUILD_OP
    set(specs ${CMAKE_CURRENT_BINARY_DIR}/${target}/none.yaml)
    file(CONFIGURE OUTPUT ${specs} CONTENT "[]")
  endif()

  paddle_ext_find_formulas(has_formulas ${specs})
  set(formulas "")
  if(has_formulas)
    list(APPEND generated ${folder}/formula_ops.cc)
    set(formulas ${folder}/formulas.h ${folder}/formulas_cpu.cc ${folder}/formulas_gpu.cu)
  endif()

  cmake_path(GET PADDLE_EXT_GENERATOR PARENT_PATH generator_parent)
  cmake_path(GET PADDLE_EXT_GENERATOR FILENAME generator_package)
  list(TRANSFORM PADDLE_EXT_GENERATOR_FILES PREPEND ${PADDLE_EXT_GENERATOR}/ OUTPUT_VARIABLE generator_files)
  add_custom_command(
    OUTPUT ${generated} ${formulas}
    COMMAND ${PADDLE_EXT_PYTHON} -m ${generator_package} generate ${specs} --prefix ${prefix} -o ${folder}
    DEPENDS ${specs} ${generator_files}
    WORKING_DIRECTORY ${generator_parent}
    COMMENT "Generating ${target}"
    VERBATIM)
  set(module ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_${target}.py)
  add_custom_command(
    OUTPUT ${module}
    COMMAND ${CMAKE_COMMAND} -E copy ${folder}/ops.py ${module}
    DEPENDS ${folder}/ops.py
    VERBATIM)

  add_custom_target(${target}_sources DEPENDS ${generated})

  if(PADDLE_MAJOR EQUAL 2)  # which ships no headers for PIR
    set_source_files_properties(${folder}/pir_ops.cc PROPERTIES HEADER_FILE_ONLY ON)
  endif()
  if(NOT PADDLE_EXT_WITH_GPU)
    list(FILTER arg_SOURCES EXCLUDE REGEX "\\.cu$")
  endif()
  add_library(${target} MODULE ${generated} ${module} ${arg_SOURCES})
  add_dependencies(${target} ${target}_sources)
  paddle_ext_add_portable_sources(${target} ${arg_SOURCES})
  paddle_ext_add_custom_op_sources(${arg_SOURCES})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${target})
  target_link_libraries(${target} PRIVATE paddle paddle_ext_runtime $<TARGET_NAME_IF_EXISTS:paddle_ext_cuda>)
  if(has_formulas)
    paddle_ext_add_formulas(${target} ${folder})
  endif()
  # A few ops take less time to compile than Paddle's headers do.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${generated} PROPERTIES UNITY_GROUP generated)
  # With absolute includes, ccache can hand Ninja the dependencies of another build folder.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_RELOCATABLE ON)
  # A kernel that is declared but not defined is then an error here, and not at import.
  target_link_options(${target} PRIVATE -Wl,--no-undefined -Wl,--allow-shlib-undefined)
endfunction()
