// Programs that the PIR executor runs one op after another, in the order in which they are written.
//
// Left alone, the executor lists every pair of ops of which one must precede the other. That takes
// a gigabyte for 6,000 ops. It then runs ops in any order that this allows, and on the CPU frees
// memory on another thread, some ops late. A marked program needs no such list, and on the CPU
// frees each tensor before the next op starts, as eager mode does. Other programs run as before.
#pragma once

namespace paddle_ext {

// An op with this attribute marks its block, and the blocks around that. Copies of a program keep
// it, but Paddle does not save it.
constexpr const char* kInOrderAttribute = "paddle_ext_in_order";
// This one marks only the blocks around the op's own, and so nothing in the global block.
constexpr const char* kOutsideInOrderAttribute = "paddle_ext_outside_in_order";

// From the first call on, the executor honours the mark. False if this build of Paddle cannot.
bool HonourInOrderMarks();

}  // namespace paddle_ext
