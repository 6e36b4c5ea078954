// One form of the kernels. It is included in a namespace that has `lanes` and `registers`, once for
// each instruction set, so these files have no guards. Each builds on those before it.

// clang-format off
#include "vectors.hpp"
#include "workers.hpp"
#include "codes.hpp"
#include "epilogue.hpp"
#include "tile.hpp"
#include "product.hpp"
#include "digits.hpp"
#include "linear.hpp"
#include "rounding.hpp"
#include "winograd.hpp"
#include "convolution.hpp"
#include "channels.hpp"
#include "attention.hpp"
#include "rows.hpp"
// clang-format on

constexpr Form form{linear,     rounded_linear, convolution, max_pool, transposition,
                    group_norm, attention,      norm,        rotary};
