// A model's append, straight from the projections of q, k and v. It has store.cu's kernels, which here also apply the
// heads' norms and RoPE, write the queries in float16, and stage the step's own rows. That saves a short step two
// launches in each layer.
//
// The grid's y counts the sides that are stored, the keys first, and then each query head of a K/V head.
#include "append.cuh"
#include "latent.cuh"

// The codes could hold a value past float16's range, but attention could not. A NaN makes this step's logits say so.
template <int N>
DEVICE void spoil_overflow(Octet (&octets)[N]) {
#pragma unroll
    for (int i = 0; i < N * OCTET; ++i) {
        float& value = octets[i / OCTET][i % OCTET];
        if (fabsf(value) > LARGEST_HALF) value = __uint_as_float(0x7fffffff);
    }
}

struct ProjectedRows {
    const RopeParameters& given;

    template <typename S, int N>
    DEVICE void operator()(u32 row, u32 position, const RowFragment<S, N>& fragment, Octet (&octets)[N]) const {
        if constexpr (S::IS_VALUES) {
            load_octets(given.v, row, fragment.head, fragment, octets);
            const ProjectedHead head(given.v, row, fragment.head, nullptr);
            if constexpr (NORMALIZES_VALUES) multiply(octets, head.inverse_rms(fragment, given.rope.epsilon));
        } else if constexpr (LATENT) {
            load_latent_key(given, row, position, fragment, octets);
        } else {
            load_turned({given.k, row, fragment.head, given.k_norm}, position, given.rope, fragment, octets);
        }
        spoil_overflow(octets);
    }
};

template <typename S, bool FEW>
DEVICE void append_side(const RopeParameters& given) {
    constexpr int N = FEW ? 1 : S::BULK_OCTETS;
    const auto row = look_up_row<S, N>(given.memory, given.rows);
    if constexpr (FEW) row.prefetch_sink_tokens();
    take_turn();
    const ProjectedRows load = {given};
    if constexpr (FEW && S::HAS_SINK_TOKENS) row.append_sink_tokens(load);
    if (row.is_warp_idle()) return;
    const Center<S, N> center(row.head, row.fragment);
    Octet octets[N];
    load(row.index, row.position(), row.fragment, octets);
    if constexpr (S::ROTATED) rotate<S>(octets);
    if (given.fresh.tiles) row.stage(center, octets, given.fresh);
    row.append(center, octets);
}

template <int N>
DEVICE void apply_temperature(Octet (&octets)[N], u32 position, const Rope& rope) {
    if (rope.temperature_scale == 0.0f) return;
    multiply(octets, fmaf(rope.temperature_scale, __logf(1 + position / rope.temperature_period), 1.0f));
}

template <int N>
DEVICE void write_queries(const RopeParameters& given) {
    const auto row = look_up_row<Keys, N>(given.memory, given.rows);
    take_turn();
    if (row.is_warp_idle()) return;
    const u32 group_size = gridDim.y - given.stored_sides;
    const u32 head = row.fragment.head * group_size + (blockIdx.y - given.stored_sides);
    Octet octets[N];
    if constexpr (LATENT) {
        const ProjectedHead tail(given.q_tail, row.index, head, nullptr);
        load_latent(given.q, row.index, head, tail, row.position(), given.rope, row.fragment, octets);
    } else {
        load_turned({given.q, row.index, head, given.q_norm}, row.position(), given.rope, row.fragment, octets);
    }
    if (!row.is_planned) return;
    apply_temperature(octets, row.position(), given.rope);
    const Output<Keys> out = {given.queries, FLOAT16, given.memory.kv_heads * group_size};
#pragma unroll
    for (int i = 0; i < N; ++i) out.store(row.index, head, row.fragment.octet(i) * OCTET, octets[i]);
}

// A model's weights have pushed these out of the L2.
DEVICE void prefetch_norms(const RopeParameters& given) {
    if (!HAS_NORMS || blockIdx.x || blockIdx.y || threadIdx.x * OCTET >= Keys::WIDTH) return;
    prefetch_to_l2(given.q_norm + threadIdx.x * OCTET);
    if (given.stored_sides) prefetch_to_l2(given.k_norm + threadIdx.x * OCTET);
}

template <bool FEW>
DEVICE void append_plane(const RopeParameters& given) {
    prefetch_norms(given);
    if (blockIdx.y >= given.stored_sides) write_queries<FEW ? 1 : Keys::BULK_OCTETS>(given);
    else if (blockIdx.y == 0) append_side<Keys, FEW>(given);
    else if constexpr (!LATENT) append_side<Values, FEW>(given);
}

extern "C" __global__ void __launch_bounds__(THREADS) append_few(const RopeParameters given) {
    append_plane<true>(given);
}

extern "C" __global__ void __launch_bounds__(THREADS) append_many(const RopeParameters given) {
    append_plane<false>(given);
}

extern "C" __global__ void __launch_bounds__(THREADS) append_sink_tokens(const RopeParameters given) {
    if (blockIdx.y == 0) append_sink_tokens_of<Keys>(given.memory, given.rows, ProjectedRows{given});
    else if constexpr (!LATENT) append_sink_tokens_of<Values>(given.memory, given.rows, ProjectedRows{given});
}
