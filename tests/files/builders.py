"""Good files from `gguf.GGUFWriter`, and files that it would refuse to write."""

import struct

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import qdequant
from qdequant.tensor import as_packed
from tests.support import assert_same_bits, to_host


def random_tensor(qtype, shape, seed=0):
    """Packed rows and their type, as `write` takes them."""
    return np.random.default_rng(seed).integers(0, 256, gguf.quant_shape_to_byte_shape(shape, qtype), np.uint8), qtype


def small_model():
    shapes = {Type.Q4_K: (3, 512), Type.Q8_0: (2, 3, 32), Type.F32: (7,), Type.IQ2_XXS: (5, 256), Type.F16: (3, 5)}
    return {f"{qtype.name}.weight": random_tensor(qtype, shape, qtype) for qtype, shape in shapes.items()}


def write(path, tensors, metadata=(), alignment=None, architecture="test", **options):
    """`metadata` holds the arguments of `add_key_value`. Returns the files written, which may be shards."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for arguments in metadata:
        writer.add_key_value(*arguments)
    for name, (data, qtype) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def string(text):
    encoded = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(encoded)) + encoded


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def entry(name, shape=(8,), qtype=Type.F32, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), qtype, offset)


def raw(keys=(), entries=(), data=b"", version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(entries), len(keys)) + b"".join([*keys, *entries])
    return header + bytes(-len(header) % 32) + data


def packed(tensors, pad_last=True):
    """A file of tensors of any size, from names to their shape, type id and bytes."""
    entries, data = [], b""
    for name, (shape, type_id, content) in tensors.items():
        data += bytes(-len(data) % 32)
        entries.append(entry(name, shape, type_id, len(data)))
        data += bytes(content)
    return raw(entries=entries, data=data + bytes(-len(data) % 32 * pad_last))


def with_unknown_type():
    """A tensor of type 99 between two that hold 0 to 7."""
    values = np.arange(8, dtype="<f4").tobytes()
    entries = [entry("before"), entry("odd", (2, 5), 99, offset=32), entry("after", offset=64)]
    return raw(entries=entries, data=values * 3)


def expected_values(data, qtype):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, qtype)


def assert_values(tensor, data, qtype):
    assert_same_bits(to_host(qdequant.dequantize(tensor)), expected_values(data, qtype), any_nan=True)


def packed_bytes(tensor):
    return as_packed(tensor).data.tobytes()
