#pragma once

namespace paddle_ext {

// From now on, Paddle's CPU kernels get their large outputs from one arena. A forked child goes
// back to Paddle's allocator.
//
// Paddle asks glibc for each tensor, aligned to a page. Its executor allocates on several threads
// and frees on another, and glibc then keeps many times what is in use: a freed block is too small
// for the next one of its size plus the alignment, and each thread has a heap of its own.
void UseHostArena();

}  // namespace paddle_ext
