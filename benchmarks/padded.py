"""Widens a small Llama with zeros, until its rows are whole blocks of every type. It then computes what it did."""

import argparse
import math
from pathlib import Path

import numpy as np

import qdequant
from qdequant.formats import find_format, reference
from qdequant.sizes import round_up

_BLOCK = 256


def write_padded(source: Path, target: Path) -> Path:
    """For a model whose heads together are as wide as it is, as SmolLM2's. The matrices become float16."""
    with qdequant.open(source) as file:
        keys = dict(file.metadata)
        names = [f"llama.{key}" for key in ("embedding_length", "attention.head_count", "attention.head_count_kv")]
        width, heads, kv_heads = (keys[name] for name in names)
        wider, tensors = round_up(width, _BLOCK), {}
        if heads * wider % width or kv_heads * wider % width:
            raise ValueError(f"the heads of {source} must grow by whole ones from a width of {width} to {wider}")
        keys |= {name: keys[name] * wider // width for name in names}
        # The zeros lower the mean square that a norm divides by.
        keys["llama.attention.layer_norm_rms_epsilon"] *= width / wider
        grown = {own: own * wider // width for own in (width, width // heads * kv_heads)}
        for name, tensor in file.items():
            values = reference.dequantize(np.ravel(tensor.data), find_format(tensor.qtype)).reshape(tensor.shape)
            padded = np.pad(values, [(0, grown.get(size, size) - size) for size in tensor.shape])
            tensors[name] = padded * np.float32(math.sqrt(width / wider)) if "norm" in name else padded.astype("f2")
        qdequant.save(target, tensors, keys)
    return target


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.padded", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    write_padded(**vars(parser.parse_args()))
