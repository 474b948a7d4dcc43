"""What a file is, when it is not the GGUF that it was taken for."""

import re

SIGNATURE_BYTES = 256

_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with 'git lfs pull'",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": "an HTML page; download the raw file instead",
    rb"lmgg|fmgg|tjgg|algg": "a model in the GGML format that came before GGUF",
    rb"FUGG": "big-endian, and only little-endian files can be read",
    rb'.{4}\0{4}\{\s*["}]': "a safetensors file",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    rb"\x80[\x02-\x05]": "a pickle, such as an old PyTorch checkpoint",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"\x08.\x12.(pytorch|onnx|tf2onnx)": "an ONNX model",
    rb"\x1f\x8b": "compressed with gzip",
    rb'\s*\{\s*"': "JSON, perhaps a server's error message",
}


def recognize(start: bytes) -> str | None:
    """Says what a file with these first bytes is, if that is known."""
    return next((f"it is {what}" for pattern, what in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def identify(start: bytes) -> str:
    return recognize(start) or f"expected the magic b'GGUF', found {start[:4]!r}"
