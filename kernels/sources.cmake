# Sorts the sources by where they lie, so that a new family needs no entry here. The emulator of the
# tests compiles the same files. A loops.cc is built once for each vector level.
string(REGEX REPLACE "[][*?]" "[\\0]" escaped "${CMAKE_CURRENT_LIST_DIR}")
file(GLOB_RECURSE PADDLE_EXT_CPU_SOURCES CONFIGURE_DEPENDS "${escaped}/[a-z]*.cc")
file(GLOB_RECURSE PADDLE_EXT_LEVEL_SOURCES CONFIGURE_DEPENDS "${escaped}/cpu/loops.cc")
file(GLOB_RECURSE PADDLE_EXT_GPU_SOURCES CONFIGURE_DEPENDS "${escaped}/gpu/[a-z]*.c[cu]")
list(REMOVE_ITEM PADDLE_EXT_CPU_SOURCES ${PADDLE_EXT_LEVEL_SOURCES} ${PADDLE_EXT_GPU_SOURCES})
