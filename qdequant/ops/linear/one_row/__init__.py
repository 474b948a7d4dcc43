"""The product in which each block serves one row of the result: one row of `x`, or a few picks of experts."""
