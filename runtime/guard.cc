#include "runtime/guard.h"

#include "kernels/errors.h"

namespace paddle_ext {

void RethrowForPaddle(const OpDef& op) {
  try {
    throw;
  } catch (const PaddleError&) {
    throw;
#ifndef PADDLE_EXT_PADDLE2  // which has no error that becomes a TypeError
  } catch (const TypeError& error) {
    PADDLE_THROW(common::errors::InvalidType("%s: %s", op.name, error.what()));
#endif
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s: %s", op.name, error.what()));
  } catch (const std::bad_alloc& error) {
    PADDLE_THROW(common::errors::ResourceExhausted("%s: %s", op.name, error.what()));
  } catch (const std::exception& error) {
    PADDLE_THROW(common::errors::Unavailable("%s: %s", op.name, error.what()));
  }
}

}  // namespace paddle_ext
