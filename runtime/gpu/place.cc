#include "runtime/device/places.h"

namespace paddle_ext {

phi::Place GpuPlace(int id) { return phi::GPUPlace(id); }

}  // namespace paddle_ext
