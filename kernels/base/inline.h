#pragma once

// Marks arithmetic that both devices share. It is inlined by force, since each of the CPU's vector
// levels must have a copy of its own.
#ifdef __CUDACC__
#define PADDLE_EXT_INLINE __host__ __device__ __forceinline__
#else
#define PADDLE_EXT_INLINE [[gnu::always_inline]] inline
#endif
