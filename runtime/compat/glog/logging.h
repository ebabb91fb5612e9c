// Some of Paddle's headers include glog, which its wheel leaves out. They only need VLOG.
#pragma once

#include <iostream>

#define VLOG(level) \
  while (false) std::cerr
