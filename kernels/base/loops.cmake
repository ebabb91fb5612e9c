# What a source needs for the compiler to vectorise the loops of loops.h. With no fused
# multiply-add, results do not depend on the vector level. The other flags change no value.
set(PADDLE_EXT_LOOP_FLAGS -ffp-contract=off -ftree-vectorize -fno-math-errno -fno-trapping-math)
