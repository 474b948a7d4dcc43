// Prefills on Hopper. Two warpgroups multiply, and one more for each side unpacks the cache for them. With SHARES_STAGES
// those two take turns at a latent layer's keys, which also serve as its values.
#include "../attend.cuh"
#include "softmax.cuh"

// A multiprocessor's registers, by thread: evenly before and after the loop, and by need during it. The widest
// sums need the most, and come with steps so short that unpacking needs less. Slices have shorter steps still.
constexpr int EVEN_REGISTERS = 128, MULTIPLYING_REGISTERS = SLICES > 1 ? 192 : Values::DIM > 192 ? 208 : 200;
constexpr int UNPACKING_REGISTERS = 2 * EVEN_REGISTERS - MULTIPLYING_REGISTERS;
static_assert(THREADS == MULTIPLYING_THREADS + 2 * WARPGROUP && TEAMS == 1);

// The same number, which ptxas must take anew. It would otherwise keep the descriptor of every 16 channels of the queries
// in two registers for the whole loop, and wide rows leave too few. The grid has no y.
DEVICE int anew(int number) {
    u32 zero;
    asm volatile("mov.u32 %0, %%ctaid.y;" : "=r"(zero));
    return number + zero;
}

template <bool SHARED>
struct Stages {
    Stage<Keys> keys[STAGES];
    Stage<Values> values[STAGES];
};

template <>
struct Stages<true> {
    union {
        Stage<Keys> keys[STAGES], values[STAGES];
    };
};

template <typename S, int GROUPS>
DEVICE void fill_stages(const BlockTask& task, const Centers& centers, WgmmaOperand<GROUPS, STEP> (&stages)[STAGES],
                        StageBarriers& barriers, int first_turn = 0, int stride = 1) {
    using Filler = Unpacker<S, STEP, WARPGROUP>;
    const Steps steps(task);
#pragma unroll 1
    for (int turn = first_turn; turn < steps.count; turn += stride) {
        barriers.wait_until_empty(turn);
        Filler::fill(task, centers, steps.position(turn) + Filler::row(), stages[u32(turn) % STAGES]);
        fence_for_products();
        barriers.mark_full(turn);
    }
}

struct WgmmaLoop : Stages<SHARES_STAGES> {
    Queries queries;

    DEVICE void run(const BlockTask& task, const Centers& centers, TeamPartials& partials) {
        __shared__ StageBarriers key_barriers, value_barriers;  // outside this struct, which the partials overwrite
        if (threadIdx.x == 0) key_barriers.set_up();
        if (threadIdx.x == 0 && !SHARES_STAGES) value_barriers.set_up();
        wait_for_copies();
        fence_for_products();
        __syncthreads();
        const int warpgroup = uniform(threadIdx.x / WARPGROUP);
        if (warpgroup < MULTIPLYING_THREADS / WARPGROUP) {
            raise_registers<MULTIPLYING_REGISTERS>();
            multiply(task, warpgroup, centers, key_barriers, value_barriers, partials);
            lower_registers<EVEN_REGISTERS>();
        } else {
            lower_registers<UNPACKING_REGISTERS>();
            unpack(task, warpgroup % 2, centers, key_barriers, value_barriers);
            meet_after_loop();
            raise_registers<EVEN_REGISTERS>();
        }
    }

private:
    // The partials take the place of this struct, and a warpgroup must meet between two changes of its registers.
    static DEVICE void meet_after_loop() { sync_at<THREADS>(1); }

    template <bool SHARED = SHARES_STAGES>
    DEVICE void unpack(const BlockTask& task, int which, const Centers& centers, StageBarriers& key_barriers,
                       StageBarriers& value_barriers) {
        Stages<SHARED>& stages = *this;
        if constexpr (SHARED) fill_stages<Keys>(task, centers, stages.keys, key_barriers, which, 2);
        else if (which == 0) fill_stages<Keys>(task, centers, stages.keys, key_barriers);
        else fill_stages<Values>(task, centers, stages.values, value_barriers);
    }

    // A step's softmax runs while the tensor cores add up the step before, and serve the other warpgroup.
    DEVICE void multiply(const BlockTask& task, int warpgroup, const Centers& centers, StageBarriers& key_barriers,
                         StageBarriers& value_barriers, TeamPartials& partials) {
        const Steps steps(task);
        WgmmaAttention attention(task, centers);
        const int first_column = warpgroup * GROUP_COLUMNS % COLUMNS, first_channel = warpgroup % SLICES * SLICE_DIM;
        const auto start_scores = [&](u32 turn) {
            key_barriers.wait_until_full(turn);
            attention.start_scores(queries, Keys::DIM > 128 ? anew(first_column) : first_column, keys[turn % STAGES]);
        };
        const auto start_sums = [&](u32 turn) {
            if constexpr (!SHARES_STAGES) value_barriers.wait_until_full(turn);
            attention.start_sums(values[turn % STAGES], first_channel);
        };
        const auto end_scores = [&](u32 turn) { SHARES_STAGES ? void() : key_barriers.mark_empty(turn); };
        const auto end_sums = [&](u32 turn) { (SHARES_STAGES ? key_barriers : value_barriers).mark_empty(turn); };

        start_scores(0);
        attention.wait_for_scores<0>();
        end_scores(0);
        attention.exponentiate(steps.position(0));
        attention.take_weights();
#pragma unroll 1
        for (int turn = 1; turn < steps.count; ++turn) {
            start_scores(turn);
            start_sums(turn - 1);
            attention.wait_for_scores<1>();
            end_scores(turn);
            attention.exponentiate(steps.position(turn));
            attention.wait_for_sums();
            end_sums(turn - 1);
            attention.take_weights();
        }
        start_sums(steps.count - 1);
        attention.wait_for_sums();
        meet_after_loop();
        attention.store(partials[0], first_channel);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const AttendParameters given) {
    attend_with<WgmmaLoop>(given);
}
