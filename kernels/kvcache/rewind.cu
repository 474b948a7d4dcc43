// Corrects a step's tables, in global memory, on their way to the constant banks. The host has planned as if all the
// drafts of the step before were accepted. A thread takes one entry, and the grid's y counts the groups of layers.
#include "../common/instructions.cuh"

extern "C" __global__ void rewind_entries(const RewindParameters given) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= at<Header>(given.tables, 0).entries) return;
    const int place = at<int>(given.tables, given.places_at + index * sizeof(int));
    if (place == NO_PLACE) return;
    const Section& section = at<Section>(given.tables, sizeof(Header) + blockIdx.y * sizeof(Section));
    Entry& entry = at<Entry>(given.tables, section.entries_at + index * sizeof(Entry));
    entry.length -= given.rejected[i64(place) * given.rejected_stride];
    // The host's `recent_start` is right only if all those drafts were rejected.
    const int first_position = entry.length - entry.rows;
    entry.recent_start = max(int(entry.recent_start), first_position + 1 - given.ring_rows);
}
