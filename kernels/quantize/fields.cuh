// Filling a block's fields from items of a byte each. This undoes qdequant/formats/fields.py. The lanes of a block
// share the work, so all of them must make the same calls.
#pragma once
#include "lanes.cuh"

template <int BYTES, typename ByteAt>
DEVICE void fill(u8 (&field)[BYTES], ByteAt byte_at) {
#pragma unroll 4
    for (u32 at = lane_in_block(); at < BYTES; at += BLOCK_LANES) field[at] = byte_at(at);
}

// In one store. For a byte of a float16, ptxas 12.9 and 13.0 store its value as an integer, and not its low bits.
DEVICE void put_half(u8 (&field)[2], Real value) {
    if (lane_in_block() == 0) *reinterpret_cast<u16*>(field) = float_to_half(value.value);
}

// `BITS` bits of each item, from `from_bit` up, fill the lowest bits of `SPAN` bytes, then the next bits of the same
// bytes, and so on. So with a span of one, the items simply follow each other.
template <int BITS, int SPAN, int BYTES, typename Item>
DEVICE void put_planes(u8 (&field)[BYTES], const Item* items, int from_bit = 0) {
    constexpr int PLANES = 8 / BITS;
    fill(field, [&](u32 at) {
        const Item* first = items + at / SPAN * SPAN * PLANES + at % SPAN;
        u32 byte = 0;
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane) {
            byte |= (first[plane * SPAN] >> from_bit) % (1u << BITS) << plane * BITS;
        }
        return byte;
    });
}
