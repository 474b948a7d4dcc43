"""The files of kernels/kvcache/, instantiated with what Python knows of a layer."""

from dataclasses import asdict

from qdequant.device.sources import instantiate
from qdequant.kvcache import layout, parameters, shapes, tables
from qdequant.kvcache.layout import Variant
from qdequant.kvcache.shapes import Shape

_COMMON_TYPES = (parameters.FLOAT_TYPE, parameters.LAYER_MEMORY, parameters.ROWS, *tables.RECORDS)


def store_source(variant: Variant) -> str:
    constants = {**_common_constants(variant), "THREADS": shapes.STORE_THREADS}
    return instantiate("kvcache/store.cu", constants, (*_COMMON_TYPES, parameters.APPEND, parameters.READ))


def attend_source(variant: Variant, shape: Shape) -> str:
    constants = {
        **_common_constants(variant),
        **{name.upper(): value for name, value in asdict(shape).items()},
        "COLUMN_TILE": shapes.COLUMN_TILE,
        "STAGES": shapes.STAGES,
        "SHARED_BYTES": shape.shared_bytes(variant),
    }
    return instantiate("kvcache/attend.cu", constants, (*_COMMON_TYPES, parameters.ATTEND))


def _common_constants(variant: Variant) -> dict[str, int]:
    return {
        **{name.upper(): value for name, value in variant._asdict().items()},
        "BULK_OCTETS": variant.bulk_octets,
        "GROUP": layout.GROUP,
        "TILE": layout.TILE,
        "OCTET": layout.OCTET,
        "RING_BITS": layout.RING_BITS,
        "BANK_BYTES": tables.BANK_BYTES,
    }
