// Prefills on Hopper. Two warpgroups multiply, and one more for each side unpacks the cache for them.
#include "../attend.cuh"
#include "softmax.cuh"
#include "unpack.cuh"

// A multiprocessor's registers, by thread: evenly before and after the loop, and by need during it. The widest
// sums need the most, and come with steps so short that unpacking needs less.
constexpr int EVEN_REGISTERS = 128, MULTIPLYING_REGISTERS = Values::DIM > 192 ? 208 : 200;
constexpr int UNPACKING_REGISTERS = 2 * EVEN_REGISTERS - MULTIPLYING_REGISTERS;
static_assert(THREADS == MULTIPLYING_THREADS + 2 * WARPGROUP && TEAMS == 1);

struct WgmmaLoop {
    Queries queries;
    Stage<Keys> keys[STAGES];
    Stage<Values> values[STAGES];

    DEVICE void run(const BlockTask& task, const Centers& centers, TeamPartials& partials) {
        __shared__ StageBarriers key_barriers, value_barriers;  // outside this struct, which the partials overwrite
        if (threadIdx.x == 0) key_barriers.set_up(), value_barriers.set_up();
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
            if (warpgroup % 2 == 0) Unpacker<Keys>::fill_all(task, centers, keys, key_barriers);
            else Unpacker<Values>::fill_all(task, centers, values, value_barriers);
            meet_after_loop();
            raise_registers<EVEN_REGISTERS>();
        }
    }

private:
    // The partials take the place of this struct, and a warpgroup must meet between two changes of its registers.
    static DEVICE void meet_after_loop() { sync_at<THREADS>(1); }

    // A step's softmax runs while the tensor cores add up the step before, and serve the other warpgroup.
    DEVICE void multiply(const BlockTask& task, int warpgroup, const Centers& centers, StageBarriers& key_barriers,
                         StageBarriers& value_barriers, TeamPartials& partials) {
        const Steps steps(task);
        WgmmaAttention attention(task, centers);
        const auto start_scores = [&](u32 turn) {
            key_barriers.wait_until_full(turn);
            attention.start_scores(queries, warpgroup * GROUP_COLUMNS, keys[turn % STAGES]);
        };
        const auto start_sums = [&](u32 turn) {
            value_barriers.wait_until_full(turn);
            attention.start_sums(values[turn % STAGES]);
        };

        start_scores(0);
        attention.wait_for_scores<0>();
        key_barriers.mark_empty(0);
        attention.exponentiate(steps.position(0));
        attention.take_weights();
#pragma unroll 1
        for (int turn = 1; turn < steps.count; ++turn) {
            start_scores(turn);
            start_sums(turn - 1);
            attention.wait_for_scores<1>();
            key_barriers.mark_empty(turn);
            attention.exponentiate(steps.position(turn));
            attention.wait_for_sums();
            value_barriers.mark_empty(turn - 1);
            attention.take_weights();
        }
        start_sums(steps.count - 1);
        attention.wait_for_sums();
        meet_after_loop();
        attention.store(partials[0]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const AttendParameters given) {
    attend_with<WgmmaLoop>(given);
}
