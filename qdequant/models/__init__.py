"""Whole models on `linear` and `KVCache`."""
