"""The one parameter of each kernel in kernels/kvcache/."""

import numpy as np

from qdequant.dtypes import FLOAT_NAMES
from qdequant.structs import Enumeration, Struct, pointer

FLOAT_TYPE = Enumeration("FloatType", FLOAT_NAMES)

LAYER_MEMORY = Struct(
    "LayerMemory",
    pool=pointer("unsigned char"),
    slots=pointer("unsigned char"),
    page_bytes=np.uint64,
    slot_bytes=np.uint64,
    layer_in_page=np.uint64,  # in bytes, like the next
    layer_in_slot=np.uint64,
    pool_pages=np.uint32,
    page_shift=np.uint32,  # log2 of the positions in a page
    page_tiles=np.uint32,
    ring_tiles=np.uint32,
    kv_heads=np.uint32,
    group=np.uint32,
)

# An array of shape (rows, heads, width) whose last axis is contiguous and aligned to 16 bytes.
ROWS = Struct(
    "Rows",
    data=pointer("const void"),
    row_stride=np.int64,  # in values
    head_stride=np.int64,
    type=FLOAT_TYPE,
)

# The step's own rows in float16, for `attend(k=, v=)`.
FRESH_ROWS = Struct("FreshRows", tiles=pointer("unsigned char"), head_tiles=np.uint32)

COMMON = (FLOAT_TYPE, LAYER_MEMORY, ROWS, FRESH_ROWS)

STORE = Struct("StoreParameters", memory=LAYER_MEMORY, k=ROWS, v=ROWS, fresh=FRESH_ROWS, rows=np.uint32)

ROPE = Struct(
    "Rope",
    frequencies=pointer("const unsigned int"),
    magnitude=np.float32,
    epsilon=np.float32,
    temperature_scale=np.float32,
    temperature_period=np.uint32,
)

ROPE_STORE = Struct(
    "RopeParameters",
    memory=LAYER_MEMORY,
    q=ROWS,  # in float32 like the next three, but in a latent layer of any type
    q_tail=ROWS,  # in a latent layer, the channels of q that turn
    k=ROWS,
    v=ROWS,
    q_norm=pointer("const float"),
    k_norm=pointer("const float"),
    rope=ROPE,
    queries=pointer(),  # the result, in float16
    fresh=FRESH_ROWS,  # with null tiles for none
    rows=np.uint32,
    stored_sides=np.uint32,  # 0 to turn only the queries
)

INDEX = Struct(
    "IndexParameters",
    memory=LAYER_MEMORY,
    index_in_page=np.uint64,  # in bytes
    q=ROWS,  # in float32, like k
    k=ROWS,
    q_norm=pointer("const float"),
    k_norm=pointer("const float"),
    rope=ROPE,
    queries=pointer("unsigned short"),  # (rows, INDEX_HEADS, INDEX_DIM), in float16
    scores=pointer("float"),  # (the launch's rows, max_blocks)
    picks=pointer("int"),  # (rows, PICKED_BLOCKS)
    first_row=np.uint32,  # of the launch
    max_blocks=np.uint32,
)

# `read` gets its sequence as parameters, since the tables have only the sequences of the step.
READ = Struct(
    "ReadParameters",
    memory=LAYER_MEMORY,
    overflow=pointer("unsigned char"),
    pages=pointer("const unsigned int"),  # the page ids, from the page of position `begin` on
    k=pointer(),
    v=pointer(),
    type=FLOAT_TYPE,
    begin=np.uint32,
    length=np.uint32,
    recent_start=np.uint32,
    slot=np.uint32,
    uncentered_bit=np.uint32,
)

ATTEND = Struct(
    "AttendParameters",
    memory=LAYER_MEMORY,
    q=ROWS,
    fresh=FRESH_ROWS,
    out=pointer(),  # of the type of q
    sinks=pointer("const void"),  # a logit for each query head, or null
    tickets=pointer("unsigned int"),
    published=pointer(),  # the results of parts
    picks=pointer("const int"),  # for sparse attention, as in `INDEX`
    sink_logit_type=FLOAT_TYPE,
    rows=np.uint32,  # with padding
    group_size=np.uint32,  # query heads to a K/V head
    scale=np.float32,
    softcap=np.float32,  # 0 for none
    window=np.int32,
    lookahead=np.int32,
    max_parts=np.int32,
    first_span=np.uint32,
    ring_rows=np.int32,
)

REWIND = Struct(
    "RewindParameters",
    tables=pointer("unsigned char"),
    rejected=pointer("const int"),
    rejected_stride=np.int32,  # in values
    places_at=np.uint32,  # past the tables: for each entry, an index into `rejected`, or `NO_PLACE`
    ring_rows=np.int32,
)
