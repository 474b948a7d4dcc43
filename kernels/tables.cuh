// The cache's bank of constant memory, which `plan` fills. qdequant/kvcache/tables.py writes these records.
#pragma once
#include "instructions.cuh"

struct Header {
    u64 page_bytes;
    u64 ring_bytes;  // of one sequence
    u32 page_shift;  // log2 of the positions in a page
    u32 ring_size;   // in positions
    u32 pages_per_slot;  // without paging
    u32 kv_heads;
    u32 rows;  // without padding
    u32 spans, entries, prompts;
    u32 entries_at, prompts_at, layers_at;  // byte offsets in the bank; the spans follow the header
};

// One sequence's part in the step. The list ends with an extra entry that only has a `first_row`.
struct Entry {
    u32 first_row;
    u32 length;  // with the step's rows
    u32 recent_start;
    u16 slot;      // which ring is the sequence's
    u16 pages_at;  // byte offset of its page ids in the bank; without paging, unused
};

// One of the parts into which attention cuts the positions of an entry with few rows.
struct Span {
    u16 entry_at;
    u8 part, parts;
};

// An entry with many rows.
struct Prompt {
    u32 entry_at;
    u32 rows_before;  // in earlier prompts
};

// The bytes that one tile of one head takes in all earlier layers.
struct Layer {
    u32 page_bytes_before, ring_bytes_before;
};

constexpr int BANK_BYTES = 65536;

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
