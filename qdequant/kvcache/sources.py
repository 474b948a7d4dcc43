"""The files of kernels/kvcache/, instantiated with what Python knows of a layer."""

from dataclasses import asdict

from qdequant.device.sources import instantiate
from qdequant.device.wgmma_source import shared_product, transposed_product
from qdequant.kvcache import parameters, tables, variant
from qdequant.kvcache.indexer import SCORE_THREADS, IndexerLayout
from qdequant.kvcache.page_lists import CHUNK_PAGES
from qdequant.kvcache.plans import STORE_THREADS
from qdequant.kvcache.rope import RopeLayout
from qdequant.kvcache.shapes import COLUMN_TILE, AttendShape, MmaShape, SparseShape, WgmmaShape
from qdequant.kvcache.variant import Variant

_COMMON_TYPES = (*parameters.COMMON, *tables.RECORDS)
_COMMON_CONSTANTS = {
    "GROUP": variant.GROUP,
    "TILE": variant.TILE,
    "OCTET": variant.OCTET,
    "SINK_TOKENS": variant.SINK_TOKENS,
    "RING_BITS": variant.RING_BITS,
    "MOST_SEARCHED_BITS": variant.MOST_SEARCHED_BITS,
    "BANK_BYTES": tables.BANK_BYTES,
    "CHUNK_PAGES": CHUNK_PAGES,
}


def store_source(variant: Variant, is_dependent: bool) -> str:
    constants = {**_constants_of(variant, is_dependent), "THREADS": STORE_THREADS}
    return instantiate("kvcache/store.cu", constants, (*_COMMON_TYPES, parameters.STORE, parameters.READ))


def rope_source(variant: Variant, rope: RopeLayout, is_dependent: bool) -> str:
    constants = {**_constants_of(variant, is_dependent), "THREADS": STORE_THREADS}
    constants |= {name.upper(): value for name, value in rope._asdict().items()}
    return instantiate("kvcache/rope.cu", constants, (*_COMMON_TYPES, parameters.ROPE, parameters.ROPE_STORE))


def index_source(variant: Variant, rope: RopeLayout, indexer: IndexerLayout, is_dependent: bool) -> str:
    constants = _constants_of(variant, is_dependent) | {name.upper(): value for name, value in rope._asdict().items()}
    constants |= {
        "INDEX_HEADS": indexer.heads,
        "INDEX_WIDTH": indexer.head_dim,
        "BLOCK_POSITIONS": indexer.block_positions,
        "PICKED_BLOCKS": indexer.picked_blocks,
        "SCORE_THREADS": SCORE_THREADS,
        "PICK_THREADS": indexer.pick_threads,
    }
    return instantiate("kvcache/sparse/index.cu", constants, (*_COMMON_TYPES, parameters.ROPE, parameters.INDEX))


def attend_source(variant: Variant, shape: AttendShape, is_dependent: bool) -> str:
    constants = {
        **_constants_of(variant, is_dependent),
        **{name.upper(): value for name, value in asdict(shape).items()},
        "THREADS": shape.threads,
        "COLUMNS": shape.columns,
        "SHARED_BYTES": shape.shared_bytes(variant),
    }
    types = (*_COMMON_TYPES, parameters.ATTEND)
    if isinstance(shape, WgmmaShape):
        constants["VALUE_PRODUCTS"] = count = shape.value_products(variant)
        products = shared_product(shape.step) + transposed_product(variant.values.dim // shape.slices // count)
        return products + instantiate("kvcache/wgmma/attend.cu", constants, types)
    assert isinstance(shape, MmaShape)
    constants |= {"COLUMN_TILE": COLUMN_TILE, "STAGE_BYTES": shape.stage_bytes(variant)}
    return instantiate(f"kvcache/{'sparse' if isinstance(shape, SparseShape) else 'mma'}/attend.cu", constants, types)


def _constants_of(variant: Variant, is_dependent: bool) -> dict[str, int]:
    constants = {**_COMMON_CONSTANTS, "LATENT": variant.latent, "IS_DEPENDENT": is_dependent}
    for prefix, side in (("K", variant.keys), ("V", variant.values)):
        facts = {**side._asdict(), "bulk_octets": side.bulk_octets}
        constants |= {f"{prefix}_{name.upper()}": value for name, value in facts.items()}
    return constants
