#include "runtime/op/guard.h"

#include "kernels/base/errors.h"

namespace paddle_ext {
namespace {

// PADDLE_THROW would end each message with a path on the machine that built this file.
template <typename Summary>
[[noreturn]] void Throw(const Summary& summary) {
  throw PaddleError(summary, "paddle_ext/runtime/op/guard.cc", __LINE__);
}

}  // namespace

void RethrowForPaddle(const OpDef& op) {
  try {
    throw;
  } catch (const PaddleError&) {
    throw;
#ifndef PADDLE_EXT_PADDLE2  // which has no error that becomes a TypeError
  } catch (const TypeError& error) {
    Throw(common::errors::InvalidType("%s: %s", op.name, error.what()));
#endif
  } catch (const std::invalid_argument& error) {
    Throw(common::errors::InvalidArgument("%s: %s", op.name, error.what()));
  } catch (const std::bad_alloc& error) {
    Throw(common::errors::ResourceExhausted("%s: %s", op.name, error.what()));
  } catch (const std::exception& error) {
    Throw(common::errors::Unavailable("%s: %s", op.name, error.what()));
  }
}

}  // namespace paddle_ext
