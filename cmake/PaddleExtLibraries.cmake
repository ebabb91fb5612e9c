# paddle_ext_find_libraries(<variable> <the folder of the `paddle` package>)
#
# The libraries that hold Paddle's code, in the order in which the loader searches them. Wheels
# split it differently: a CUDA one has libphi_gpu.so, libpir.so and libcinnapi.so besides. So these
# are what libpaddle.so loads from the wheel, less those that define nothing in Paddle's namespaces.
function(paddle_ext_find_libraries variable root)
  if(NOT CMAKE_READELF OR NOT CMAKE_NM)
    message(FATAL_ERROR "paddle_ext needs readelf and nm. Install them with `apt install binutils`.")
  endif()
  set(found ${root}/base/libpaddle.so)
  set(seen ${found})
  set(unread ${found})
  while(unread)
    list(POP_FRONT unread library)
    execute_process(COMMAND ${CMAKE_READELF} --dynamic ${library}
      OUTPUT_VARIABLE entries COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "\\(NEEDED\\)[^\n]*" entries "${entries}")
    foreach(entry IN LISTS entries)
      string(REGEX REPLACE ".*\\[(.*)\\].*" "\\1" name "${entry}")
      set(needed ${root}/libs/${name})
      if(NOT EXISTS ${needed} OR needed IN_LIST seen)
        continue()
      endif()
      list(APPEND seen ${needed})
      list(APPEND unread ${needed})
      execute_process(COMMAND ${CMAKE_NM} --dynamic --defined-only --no-sort ${needed}
        OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
      if(symbols MATCHES " _ZNK?(3phi|3pir|4cinn|6common|6paddle)")
        list(APPEND found ${needed})
      endif()
    endforeach()
  endwhile()
  set(${variable} ${found} PARENT_SCOPE)
endfunction()
