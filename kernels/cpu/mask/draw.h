// Draws the mask that Paddle's dropout would draw on the CPU, several times faster.
#pragma once

#include <cstdint>
#include <random>

namespace paddle_ext::cpu {

// Takes one number for each element, or none at a rate of 1. A set bit means kept. Each row starts
// at a byte, with its first element in the lowest bit.
void DrawMask(uint8_t* bits, int64_t rows, int64_t width, float rate, std::mt19937_64& engine);

}  // namespace paddle_ext::cpu
