// Dependent launch, for sources that define IS_DEPENDENT.
#pragma once
#include "instructions.cuh"

// Lets the next kernel start, and waits for the one ahead to end. Until then a kernel may read only constant memory,
// and prefetch. A block with nothing to do must come here too, or its kernel could end before the one ahead.
// Twice does no harm.
DEVICE void take_turn() {
    if constexpr (IS_DEPENDENT) asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
}

// Only a hint, so it may come before `take_turn`.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Likewise, for whole vectors. It came with sm_90, as dependent launch did.
DEVICE void prefetch_in_bulk(const void* start, u32 bytes) {
    if constexpr (IS_DEPENDENT) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}
