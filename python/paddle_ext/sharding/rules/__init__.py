"""How each op may be cut: the factors of its operands and results.

The rule of one of Paddle's ops is a function in `paddle_ops.py`. That of ours or a user's is the
`sharding` key of its entry in ops.yaml. If the op must also be changed to work on a piece, as a
reshape must, add that to `_SPECIAL` in `emit/program.py`.
"""
