"""The one parameter of each kernel in kernels/kvcache/."""

import numpy as np

from qdequant.dtypes import FLOAT_NAMES
from qdequant.structs import Enumeration, Struct, pointer

FLOAT_TYPE = Enumeration("FloatType", FLOAT_NAMES)

LAYER_MEMORY = Struct(
    "LayerMemory",
    pool=pointer("unsigned char"),
    rings=pointer("unsigned char"),
    layer=np.uint32,
    kv_heads=np.uint32,
)

# An array of shape (rows, heads, HEAD_DIM) whose last axis is contiguous and aligned to 16 bytes.
ROWS = Struct(
    "Rows",
    data=pointer("const void"),
    row_stride=np.int64,  # in values
    head_stride=np.int64,
    type=FLOAT_TYPE,
)

APPEND = Struct("AppendParameters", memory=LAYER_MEMORY, k=ROWS, v=ROWS, rows=np.uint32)

READ = Struct(
    "ReadParameters",
    memory=LAYER_MEMORY,
    pages=pointer("const unsigned short"),  # the sequence need not be in the step, and so in the bank
    k=pointer(),
    v=pointer(),
    type=FLOAT_TYPE,
    length=np.uint32,
    recent_start=np.uint32,
    slot=np.uint32,
)

ATTEND = Struct(
    "AttendParameters",
    memory=LAYER_MEMORY,
    q=ROWS,
    out=pointer(),  # of the type of q
    sinks=pointer("const void"),  # null for none
    tickets=pointer("unsigned int"),
    published=pointer(),  # the results of parts
    sink_type=FLOAT_TYPE,
    rows=np.uint32,  # with padding
    group_size=np.uint32,  # query heads to a K/V head
    scale=np.float32,
    softcap=np.float32,  # 0 for none
    window=np.int32,
    max_parts=np.int32,
)
