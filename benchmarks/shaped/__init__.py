"""The sizes, keys and tensors of well-known models, as llama.cpp's converter writes them."""

from benchmarks.shaped import deepseek, gemma4, llama, mistral, qwen, skewed

SHAPES = llama.SHAPES | qwen.SHAPES | gemma4.SHAPES | mistral.SHAPES | deepseek.SHAPES | skewed.SHAPES
