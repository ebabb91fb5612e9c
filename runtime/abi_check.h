#pragma once

namespace paddle_ext {

// Throws std::runtime_error unless Paddle's libraries lay a tensor out as its headers told us.
// Build options that the wheel does not record can change that.
void RequireSameTensorLayout();

}  // namespace paddle_ext
