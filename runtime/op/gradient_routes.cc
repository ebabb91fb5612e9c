#include "runtime/op/gradient_routes.h"

namespace paddle_ext {

GradientRoutes& TheGradientRoutes() {
  static auto* const routes = new GradientRoutes;  // statics outlive Paddle's allocators
  return *routes;
}

}  // namespace paddle_ext
