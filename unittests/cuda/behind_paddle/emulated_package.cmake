# Included after a user's project(): the emulator runs its .cu files, in place of nvcc and CUDA.
add_library(paddle_ext_cuda INTERFACE)
target_include_directories(paddle_ext_cuda SYSTEM INTERFACE ${CMAKE_CURRENT_LIST_DIR}/../../simt/include)
target_link_libraries(paddle_ext_cuda INTERFACE ${PADDLE_EXT_RUNTIME}/libsimt.so)
file(GLOB cuda_sources ops/*.cu)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
