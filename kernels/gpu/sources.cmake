# Listed apart, because the emulator of the tests compiles the same files.
set(PADDLE_EXT_GPU_SOURCES
  comm/all_reduce.cu
  comm/courier.cc
  comm/group.cc
  comm/nccl.cc
  comm/peers.cc
  comm/report.cc
  comm/shared_memory.cc
  comm/staging.cu
  comm/vendor_route.cc
  comm/watchdog.cc
  convert.cu
  event.cc
  mask/mask.cu
  memory.cc
  norm/backward.cu
  norm/forward.cu
  norm/norm.cc
  optim/alarm.cc
  optim/backend.cc
  optim/decisions.cu
  optim/gradients.cu
  optim/plan.cc
  optim/update.cu
  stream.cc
  workspace.cc)
list(TRANSFORM PADDLE_EXT_GPU_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
