// The first half of a LoRA: shrunk = gains * (A @ x), with A in float16. With TAKES_NORM, `x` is before its RMS norm.
//
// A block takes whole rows of both, so no sum crosses blocks. `dots` give each row blocks of its own, which is quickest
// for a few. `tiles` share A between rows of one expert, on the tensor cores.
#include "math.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int OCTET = 8, VECTOR_BYTES = 16;
constexpr int MMA_ROWS = 8, LANES_PER_ROW = 4;

// Eight neighbouring values as they were loaded, or zeros.
template <bool IS_WIDE, bool IS_BFLOAT = false>
struct Octet {
    static constexpr int VECTORS = IS_WIDE ? 2 : 1;
    union {
        uint4 vectors[VECTORS] = {};
        u32 words[4 * VECTORS];
    };

    DEVICE void load(const void* array, u64 first_value, u32 octet) {
        const uint4* own = static_cast<const uint4*>(array) + (first_value / OCTET + octet) * VECTORS;
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) vectors[i] = own[i];
    }

    DEVICE float operator[](int i) const {
        if constexpr (IS_WIDE) return __uint_as_float(words[i]);
        const u16 half = words[i / 2] >> i % 2 * 16;
        return IS_BFLOAT ? bfloat16_to_float(half) : half_to_float(half);
    }
};

// One octet of columns, of some rows of `x` and some of A.
template <int ROWS, int RANKS>
struct Operands {
    Octet<IS_FLOAT32, IS_BFLOAT16> x[ROWS];
    Octet<false> a[RANKS];
    Octet<true> norm_weight;

    // A's rows are counted through all experts.
    DEVICE void load(const ShrinkParameters& given, const u32 (&rows)[ROWS], u32 rank, u32 rank_stride, u32 octet) {
        if (octet >= given.columns / OCTET) return;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) x[i].load(given.x, u64(rows[i]) * given.x_stride, octet);
#pragma unroll
        for (int i = 0; i < RANKS; ++i) a[i].load(given.a, u64(rank + i * rank_stride) * given.columns, octet);
        if constexpr (TAKES_NORM) norm_weight.load(given.norm_weight, 0, octet);
    }

    DEVICE float weighed(int row, int i) const { return TAKES_NORM ? x[row][i] * norm_weight[i] : x[row][i]; }
};

// An id out of range makes the product's result NaN, whichever expert it gets here.
DEVICE u32 expert_of(const ShrinkParameters& given, u32 row) {
    return given.ids ? min(given.ids[row % given.id_count], given.experts - 1) : 0;
}

DEVICE u32 x_row_of(const ShrinkParameters& given, u32 row) { return given.ids ? row / given.x_repeat : row; }

DEVICE float norm_factor(const ShrinkParameters& given, float squares) {
    return TAKES_NORM ? reciprocal_root(__fdividef(squares, given.columns) + given.epsilon) : 1;
}

// A model's matrices have pushed all these out of the L2. In the first row's blocks, a warp takes a share of each.
DEVICE void prefetch_weights(const ShrinkParameters& given) {
    if (given.ids || blockIdx.y || lane_id()) return;
    const auto prefetch = [](int warp, const void* array, u32 bytes) {
        if (threadIdx.x / WARP != warp) return;
        const u32 share = (bytes / VECTOR_BYTES + gridDim.x - 1) / gridDim.x * VECTOR_BYTES, first = blockIdx.x * share;
        if (first < bytes) prefetch_in_bulk(static_cast<const u8*>(array) + first, min(share, bytes - first));
    };
    prefetch(0, given.a, given.ranks * given.columns * sizeof(u16));
    prefetch(1, given.gains, given.ranks * sizeof(float));
    prefetch(2, given.norm_weight, TAKES_NORM * given.columns * sizeof(float));
    prefetch(3, given.b, given.b_bytes);
}

// Each of a row's blocks writes some of its norm.
DEVICE void write_norm(const ShrinkParameters& given, u32 row, float factor) {
    const u32 blocks = gridDim.x;
    for (u32 octet = threadIdx.x * blocks + blockIdx.x; octet < given.columns / OCTET; octet += THREADS * blocks) {
        Operands<1, 1> own;
        own.load(given, {row}, 0, 0, octet);
        const u64 first_pair = u64(row) * given.columns / 2 + octet * (OCTET / 2);
#pragma unroll
        for (int pair = 0; pair < OCTET / 2; ++pair) {
            const float low = own.weighed(0, 2 * pair) * factor, high = own.weighed(0, 2 * pair + 1) * factor;
            if (given.is_float16) static_cast<Half2*>(given.normalized)[first_pair + pair] = pack_halves(low, high);
            else static_cast<float2*>(given.normalized)[first_pair + pair] = {low, high};
        }
    }
}

// Adds up one of the sums that each warp has left, in their order.
template <int COUNT>
DEVICE float total_of(const float (&of_warps)[WARPS][COUNT], int index) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += of_warps[warp][index];
    return total;
}

// A block has RANKS rows of A and one row of the result. The sum of the squares follows those of the ranks.
template <int RANKS>
DEVICE void dots(const ShrinkParameters& given) {
    constexpr int AT_ONCE = TAKES_NORM ? 1 : 4 / RANKS;  // more registers would keep the next kernel's blocks out
    __shared__ float of_warps[WARPS][RANKS + 1];
    prefetch_weights(given);
    take_turn();
    const u32 row = blockIdx.y, first_rank = expert_of(given, row) * given.ranks + blockIdx.x * RANKS;
    const u32 octets = given.columns / OCTET, x_row = x_row_of(given, row);
    const float gain = given.gains[first_rank + threadIdx.x % RANKS];
    float sums[RANKS + 1] = {};
#pragma unroll 1
    for (u32 first = threadIdx.x; first < octets; first += AT_ONCE * THREADS) {
        Operands<1, RANKS> loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) loaded[i].load(given, {x_row}, first_rank, 1, first + i * THREADS);
#pragma unroll
        for (int i = 0; i < AT_ONCE * OCTET; ++i) {
            const auto& own = loaded[i / OCTET];
            const int column = i % OCTET;
#pragma unroll
            for (int rank = 0; rank < RANKS; ++rank) sums[rank] += own.weighed(0, column) * own.a[rank][column];
            sums[RANKS] += own.x[0][column] * own.x[0][column];
        }
    }
#pragma unroll
    for (int i = 0; i < RANKS + TAKES_NORM; ++i) sums[i] = warp_sum(sums[i]);
#pragma unroll
    for (int i = 0; i < RANKS + TAKES_NORM; ++i) {
        if (lane_id() == 0) of_warps[threadIdx.x / WARP][i] = sums[i];
    }
    __syncthreads();
    const float factor = norm_factor(given, total_of(of_warps, RANKS));
    float* shrunk = given.shrunk + u64(row) * given.ranks + blockIdx.x * RANKS;
    if (threadIdx.x < RANKS) shrunk[threadIdx.x] = total_of(of_warps, threadIdx.x) * factor * gain;
    if constexpr (TAKES_NORM) write_norm(given, row, factor);
}

// sums (16 x 8) += a (16 x 8) times x (8 x 8), across the warp. TF32 has float16's digits and float32's range.
DEVICE void multiply_add_tf32(float (&sums)[4], const float (&a)[4], float x0, float x1) {
    const auto rounded = [](float value) {
        u32 bits = __float_as_uint(value);
        if constexpr (IS_FLOAT32) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
        return bits;
    };
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(rounded(x0)), "r"(rounded(x1)));
}

// A warp's share of a tile, whose `x` is GROUPS of eight rows. Warps take turns at the columns, and lane 4g + t has:
//
//                        | warp 0                | warp 1                | ...
//     ranks g and g + 8  | t = 0 |  1 |  2 |  3  | t = 0 |  1 |  2 |  3  |          an octet each
//     row g of a group   | t = 0 |  1 |  2 |  3  | t = 0 |  1 |  2 |  3  |
//
// It leaves its sums by row, and in each the sum of the squares follows those of the ranks.
template <int GROUPS>
DEVICE void multiply_tile(const ShrinkParameters& given, const u32 (&x_rows)[GROUPS], u32 first_rank, float* left) {
    constexpr int AT_ONCE = GROUPS > 1 ? 1 : 4, STRIDE = WARPS * LANES_PER_ROW, PITCH = TILE_RANKS + 1;
    float sums[GROUPS][4] = {}, squares[GROUPS] = {};
#pragma unroll 1
    for (u32 first = threadIdx.x / WARP * LANES_PER_ROW; first < given.columns / OCTET; first += AT_ONCE * STRIDE) {
        Operands<GROUPS, 2> loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            loaded[i].load(given, x_rows, first_rank + lane_g(), TILE_RANKS / 2, first + i * STRIDE + lane_t());
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE * OCTET; i += 2) {
            const auto& own = loaded[i / OCTET];
            const int even = i % OCTET, odd = even + 1;
            const float a[] = {own.a[0][even], own.a[1][even], own.a[0][odd], own.a[1][odd]};
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) {
                multiply_add_tf32(sums[group], a, own.weighed(group, even), own.weighed(group, odd));
                squares[group] += own.x[group][even] * own.x[group][even] + own.x[group][odd] * own.x[group][odd];
            }
        }
    }
#pragma unroll
    for (int group = 0; group < GROUPS; ++group, left += MMA_ROWS * PITCH) {
#pragma unroll
        for (int i = 0; i < 4; ++i) left[(2 * lane_t() + i % 2) * PITCH + lane_g() + i / 2 * 8] = sums[group][i];
        if constexpr (TAKES_NORM) {
            squares[group] += __shfl_xor_sync(ALL_LANES, squares[group], 1);
            squares[group] += __shfl_xor_sync(ALL_LANES, squares[group], 2);
            if (lane_t() == 0) left[lane_g() * PITCH + TILE_RANKS] = squares[group];
        }
    }
}

// A block has TILE_RANKS rows of one expert's A, and those of a span of rows that picked it. It lists them in any
// order, since a row's result does not depend on its place.
template <int ROWS>
DEVICE void tiles(const ShrinkParameters& given) {
    static_assert(ROWS * TILE_RANKS <= THREADS);
    constexpr int GROUPS = ROWS / MMA_ROWS, PITCH = TILE_RANKS + 1;
    __shared__ float of_warps[WARPS][ROWS * PITCH];
    __shared__ u16 listed[MAX_SPAN];
    __shared__ u32 count;
    prefetch_weights(given);
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    take_turn();
    const u32 first_row = blockIdx.y * given.span, first_rank = blockIdx.z * given.ranks + blockIdx.x * TILE_RANKS;
    const u32 own_row = threadIdx.x / TILE_RANKS, own_rank = threadIdx.x % TILE_RANKS;
    const float gain = given.gains[first_rank + own_rank];
    for (u32 i = threadIdx.x; i < min(given.span, given.rows - first_row); i += THREADS) {
        if (expert_of(given, first_row + i) == blockIdx.z) listed[atomicAdd(&count, 1)] = i;
    }
    __syncthreads();
    for (u32 first = 0; first < count; first += ROWS) {
        u32 x_rows[GROUPS];
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            x_rows[group] = x_row_of(given, first_row + listed[min(first + group * MMA_ROWS + lane_g(), count - 1)]);
        }
        multiply_tile(given, x_rows, first_rank, of_warps[threadIdx.x / WARP]);
        __syncthreads();
        if (own_row < ROWS && first + own_row < count) {
            const float factor = norm_factor(given, total_of(of_warps, own_row * PITCH + TILE_RANKS));
            const u64 at = u64(first_row + listed[first + own_row]) * given.ranks + blockIdx.x * TILE_RANKS + own_rank;
            given.shrunk[at] = total_of(of_warps, own_row * PITCH + own_rank) * factor * gain;
        }
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) dots_of_1(const ShrinkParameters given) { dots<1>(given); }
extern "C" __global__ void __launch_bounds__(THREADS, 1) dots_of_2(const ShrinkParameters given) { dots<2>(given); }
extern "C" __global__ void __launch_bounds__(THREADS, 1) dots_of_4(const ShrinkParameters given) { dots<4>(given); }
extern "C" __global__ void __launch_bounds__(THREADS, 1) tiles_of_8(const ShrinkParameters given) { tiles<8>(given); }
extern "C" __global__ void __launch_bounds__(THREADS, 1) tiles_of_32(const ShrinkParameters given) { tiles<32>(given); }
