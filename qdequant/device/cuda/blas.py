"""cuBLAS, called directly: `cupy.matmul` has no strided output, no tf32 and no scale on the device."""

import cupy
import numpy as np
from cupy.cuda import runtime
from cupy_backends.cuda.libs import cublas

from qdequant.dtypes import float_name

_DATA_TYPES = {"float32": runtime.CUDA_R_32F, "float16": runtime.CUDA_R_16F, "bfloat16": 14}  # CUDA_R_16BF
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_ONE_AND_ZERO = np.array([1, 0], np.float32)


def multiply_transposed(x: cupy.ndarray, w: cupy.ndarray, out: cupy.ndarray, scales: cupy.ndarray | None) -> None:
    (rows, k), n, name = x.shape, len(w), float_name(x.dtype)
    data_type = _DATA_TYPES[name]
    compute_type = cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if name == "float32" else cublas.CUBLAS_COMPUTE_32F
    alpha = _ONE_AND_ZERO.ctypes.data if scales is None else scales.data.ptr
    beta = alpha + _ONE_AND_ZERO.itemsize
    out_pitch = max(n, out.strides[0] // out.itemsize)

    handle = cupy.cuda.device.get_cublas_handle()
    pointer_mode, math_mode = cublas.getPointerMode(handle), cublas.getMathMode(handle)
    try:
        cublas.setPointerMode(
            handle, cublas.CUBLAS_POINTER_MODE_HOST if scales is None else cublas.CUBLAS_POINTER_MODE_DEVICE
        )
        cublas.setMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        # cuBLAS is column-major, so it computes the transposed result.
        cublas.gemmEx(
            handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, n, rows, k,
            alpha, w.data.ptr, data_type, k, x.data.ptr, data_type, k,
            beta, out.data.ptr, data_type, out_pitch,
            compute_type, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
    finally:
        cublas.setPointerMode(handle, pointer_mode)
        cublas.setMathMode(handle, math_mode)
