"""The product that is a single kernel, and keeps `x` in registers: for up to 16 rows, or a few picks of experts."""
