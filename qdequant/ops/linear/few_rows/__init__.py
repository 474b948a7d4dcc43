"""The product that keeps `x` in registers: for a few rows, or a few picks of experts."""
