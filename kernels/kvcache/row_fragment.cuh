// How the threads that append or read divide rows among them.
#pragma once
#include "codec.cuh"

// A thread's part of a row: N octets of one rotation. The grid's x is (rows, head, rotation).
template <typename S, int N>
struct RowFragment : Spread<S, N> {
    static constexpr int LANES = Spread<S, N>::LANES;
    static constexpr u32 BLOCK_ROWS = THREADS / LANES;
    using Spread<S, N>::octet;
    u32 row, head;

    DEVICE explicit RowFragment(u32 kv_heads) : Spread<S, N>(blockIdx.x % S::ROTATIONS * LANES + threadIdx.x % LANES) {
        const u32 rows_and_head = blockIdx.x / S::ROTATIONS;
        row = rows_and_head / kv_heads * BLOCK_ROWS + row_in_block();
        head = rows_and_head % kv_heads;
    }

    static DEVICE u32 row_in_block() { return threadIdx.x / LANES; }

    // Quantizes the octets, and stores them if `wanted`. Every lane must call it, since the lanes of a warp shuffle
    // together. The marks replace `uncentered_bit` in the scales.
    template <typename F>
    DEVICE void write(u8* tile, u32 position, const Octet (&octets)[N], bool wanted, u32 uncentered_bit = 0,
                      const u32 (&marks)[N] = {}) const {
        Quantized quantized[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
            quantized[i] = quantize<S, F>(octets[i], marks[i]);
            if constexpr (S::CENTERED) quantized[i].scale = quantized[i].scale & ~uncentered_bit | marks[i];
        }
        if (!wanted) return;
#pragma unroll
        for (int i = 0; i < N; ++i) store_octet<F>(tile, position % TILE, octet(i), quantized[i]);
    }

    template <typename F>
    DEVICE void read(const u8* tile, u32 position, Octet (&octets)[N]) const {
#pragma unroll
        for (int i = 0; i < N; ++i) read_octet<F>(tile, position % TILE, octet(i), octets[i]);
    }

    template <typename F>
    DEVICE void read_marks(const u8* tile, u32 position, u32 uncentered_bit, u32 (&marks)[N]) const {
        if constexpr (S::CENTERED) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                marks[i] = at<u16>(tile, F::scale_at(octet(i) / GROUP_LANES, position % TILE)) & uncentered_bit;
            }
        }
    }
};
