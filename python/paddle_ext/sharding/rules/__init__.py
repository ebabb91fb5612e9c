"""How each op may be cut: the factors of its operands and results."""
