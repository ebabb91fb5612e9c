// Lets a spec name one of Paddle's own InferMeta functions, which vary between its versions.
#pragma once

#include <type_traits>

#include "kernels/base/errors.h"
#include "paddle/phi/infermeta/backward.h"
#include "paddle/phi/infermeta/binary.h"
#include "paddle/phi/infermeta/fusion.h"
#include "paddle/phi/infermeta/multiary.h"
#include "paddle/phi/infermeta/nullary.h"
#include "paddle/phi/infermeta/ternary.h"
#include "paddle/phi/infermeta/unary.h"

// Defines paddles::<function>Finder, which can be called if this Paddle has the function and the
// arguments fit it. The call is unqualified, so that an unknown name is no error.
#define PADDLE_EXT_FIND_INFER_META(function)                                                   \
  namespace paddles {                                                                          \
  struct function##Finder {                                                                    \
    static constexpr const char* kName = #function;                                            \
    template <typename... Arguments>                                                           \
    auto operator()(const Arguments&... arguments) const -> decltype(function(arguments...)) { \
      return function(arguments...);                                                           \
    }                                                                                          \
  };                                                                                           \
  }                                                                                            \
  static_assert(true)

namespace paddle_ext::meta {

template <typename Function, typename... Arguments>
inline constexpr bool kFits = std::is_invocable_v<Function, const Arguments&...> ||
                              std::is_invocable_v<Function, const Arguments&..., phi::MetaConfig>;

// Some take a MetaConfig, which says whether every dimension must be known by now.
template <typename Function, typename... Arguments>
void Call([[maybe_unused]] phi::MetaConfig config, const Arguments&... arguments) {
  if constexpr (std::is_invocable_v<Function, const Arguments&..., phi::MetaConfig>) {
    Function()(arguments..., config);
  } else {
    Function()(arguments...);  // an error here: infer_meta.param does not fit Paddle's function
  }
}

// For a name that the library may define itself, with parameters of its own. Only the linker
// knows whether it does.
template <typename Function, typename... Arguments>
void CallIfItFits([[maybe_unused]] phi::MetaConfig config, const Arguments&... arguments) {
  if constexpr (kFits<Function, Arguments...>) {
    Call<Function>(config, arguments...);
  } else {
    Fail<std::runtime_error>("this Paddle's ", Function::kName,
                             " does not take infer_meta.param and the outputs; change the spec, "
                             "or define the function as generated/infer_meta.h declares it");
  }
}

}  // namespace paddle_ext::meta
