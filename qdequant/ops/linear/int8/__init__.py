"""The product in 8 bits: both operands are rotated and rounded row by row, and then multiplied as plain integers."""
