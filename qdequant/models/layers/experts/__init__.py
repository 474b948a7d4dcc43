"""Experts that lie in pinned host memory, and the pool of slots in which the GPU caches them."""
