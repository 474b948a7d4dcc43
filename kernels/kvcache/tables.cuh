// The step's tables, which `plan` writes to constant memory. qdequant/kvcache/tables.py describes their records.
#pragma once
#include "../common/instructions.cuh"

extern "C" {
__constant__ __align__(16) u32 bank[BANK_BYTES / sizeof(u32)];
}

DEVICE const Header& header() { return *reinterpret_cast<const Header*>(bank); }

// A record that ends past the bank comes from the copy in global memory.
template <typename Record>
DEVICE Record record(u32 list_at, u32 index = 0) {
    constexpr int WORDS = sizeof(Record) / sizeof(u32);
    const u32 first_byte = list_at + index * u32(sizeof(Record));
    union {
        u32 words[WORDS];
        Record whole;
    } found;
    if (first_byte <= BANK_BYTES - sizeof(Record)) {
#pragma unroll
        for (int i = 0; i < WORDS; ++i) found.words[i] = at<u32>(reinterpret_cast<const u8*>(bank) + first_byte, 4 * i);
    } else {
#pragma unroll
        for (int i = 0; i < WORDS; ++i) found.words[i] = __ldg(reinterpret_cast<const u32*>(header().spill + first_byte) + i);
    }
    return found.whole;
}

DEVICE Section section_of(const LayerMemory& memory) { return record<Section>(sizeof(Header), memory.group); }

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

DEVICE Entry entry_of_row(const Section& section, u32 row) {
    const auto first_row = [&](u32 index) { return record<Entry>(section.entries_at, index).first_row; };
    const bool one_row_each = header().entries == header().rows;
    return record<Entry>(section.entries_at, one_row_each ? row : search(header().entries, row, first_row));
}

DEVICE int first_new_position(const Entry& entry) { return entry.length - entry.rows; }

// The id of a sequence's `index`th page. qdequant/kvcache/page_lists.py describes the directory.
DEVICE u32 page_id(const Entry& entry, u32 index) {
    const int chunk = record<int>(entry.directory_at, index / CHUNK_PAGES);
    const bool is_run = chunk & 1;
    return is_run ? index + (chunk >> 1) : record<u32>(chunk, index);
}
