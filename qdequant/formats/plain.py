"""Types that store each value by itself."""

from qdequant.formats.description import plain_format
from qdequant.formats.fields import BlockField
from qdequant.ptx import Float, Int, Long

_QUIET_NAN = 0x7FC00000


@plain_format(4, "float32")
def f32(value: BlockField) -> Float:
    return value.u32().as_float()


@plain_format(2, "float16")
def f16(value: BlockField) -> Float:
    return value.f16()


@plain_format(2, "bfloat16")
def bf16(value: BlockField) -> Float:
    return (value.u16() << 16).as_float()


@plain_format(8, "float64")
def f64(value: BlockField) -> Float:
    bits = _u64(value)
    return bits.code.compute(Float, "cvt.rn.f32.f64", bits.name)


@plain_format(1, "float8_e4m3fn")
def f8_e4m3(value: BlockField) -> Float:
    byte = value.u8()
    signed = (e4m3_magnitude(byte).as_int() | (byte >> 7) << 31).as_float()
    return (~(byte & 0x7F).equals(0x7F)).select(signed, _QUIET_NAN)


@plain_format(1, "int8")
def i8(value: BlockField) -> Float:
    return value.u8().sign_extend(8).to_float()


@plain_format(2, "int16")
def i16(value: BlockField) -> Float:
    return value.u16().sign_extend(16).to_float()


@plain_format(4, "int32")
def i32(value: BlockField) -> Float:
    return value.u32().to_float()


@plain_format(8, "int64")
def i64(value: BlockField) -> Float:
    return _u64(value).to_float()


def e4m3_magnitude(byte: Int) -> Float:
    """The low seven bits as an e4m3 number: in a float32's place they lack only the difference of the biases."""
    return ((byte & 0x7F) << 20).as_float() * 2.0 ** (127 - 7)


def _u64(value: BlockField) -> Long:
    low, high = value.u32(0), value.u32(4)
    return low.code.compute(Long, "mov.b64", f"{{{low}, {high}}}")
