# The rounds over shared memory, with threads as ranks, under ThreadSanitizer.
cmake_minimum_required(VERSION 3.25)
project(protocol LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(comm ${root}/kernels/comm)
include_directories(${root})
# Unused functions are dropped, and with them the need for the loops of other kernels.
add_compile_options(-fsanitize=thread -O1 -g1 -ffunction-sections)
add_link_options(-fsanitize=thread LINKER:--gc-sections)

add_library(common OBJECT threads.cc ${comm}/collective.cc ${comm}/host/algorithms.cc
  ${comm}/host/process.cc ${comm}/host/segment.cc
  ${root}/kernels/cpu/loops.cc ${root}/kernels/cpu/machine.cc)
target_compile_definitions(common PRIVATE PADDLE_EXT_VECTOR_LEVEL=baseline)

# Builds the test with one piece of the exchange's text replaced.
function(add_variant name from to)
  set(source ${comm}/host/shared_exchange.cc)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(REPLACE "${from}" "${to}" text "${text}")
  file(GENERATE OUTPUT ${name}.cc CONTENT "${text}")
  add_executable(${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_link_libraries(${name} PRIVATE common)
endfunction()

add_executable(unchanged ${comm}/host/shared_exchange.cc)
target_link_libraries(unchanged PRIVATE common)
add_variant(relaxed_flag "round.store(round_)" "round.store(round_, std::memory_order_relaxed)")
add_variant(one_outbox "TurnOf(round) == 0 ? from : size()" "from")
