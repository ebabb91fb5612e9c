# A library of its own, with hidden symbols, so that the linker cannot swap any of its inline
# functions for copies that a sanitizer has instrumented.
find_package(Threads REQUIRED)
add_library(simt SHARED fiber.cc memory.cc multiprocessor.cc runtime.cc scheduler.cc)
target_include_directories(simt PUBLIC ../..)
target_include_directories(simt SYSTEM PUBLIC include)
target_compile_features(simt PUBLIC cxx_std_17)
target_compile_options(simt PRIVATE -O2 -g1 -Wall -Wextra)
target_link_options(simt PRIVATE LINKER:-Bsymbolic)
target_link_libraries(simt PRIVATE Threads::Threads)
set_target_properties(simt PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
