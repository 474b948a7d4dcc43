// The cache's bank of constant memory, which `plan` fills. qdequant/kvcache/tables.py describes its records.
#pragma once
#include "../common/instructions.cuh"

extern "C" {
__constant__ __align__(16) u8 bank[BANK_BYTES];
}

template <typename Record>
DEVICE const Record& record(u32 list_at, u32 index = 0) {
    return reinterpret_cast<const Record*>(bank + list_at)[index];
}

DEVICE const Header& header() { return record<Header>(0); }

DEVICE int row_count(u32 entry_at) { return record<Entry>(entry_at, 1).first_row - record<Entry>(entry_at).first_row; }

// The last index below `count` whose key is at most `target`. Keys ascend from 0.
template <typename Key>
DEVICE u32 search(u32 count, u32 target, Key key) {
    u32 low = 0, high = count;
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (key(middle) <= target) low = middle;
        else high = middle;
    }
    return low;
}

DEVICE u32 entry_of_row(u32 row) {
    const u32 entries_at = header().entries_at;
    const auto first_row = [&](u32 index) { return record<Entry>(entries_at, index).first_row; };
    const bool one_row_each = header().entries == header().rows;
    return entries_at + sizeof(Entry) * (one_row_each ? row : search(header().entries, row, first_row));
}
