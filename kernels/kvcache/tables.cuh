// The step's tables, which `plan` writes to constant memory. qdequant/kvcache/tables.py describes their records.
#pragma once
#include "../common/instructions.cuh"

extern "C" {
__constant__ __align__(16) u32 bank[BANK_BYTES / sizeof(u32)];
}

DEVICE const Header& header() { return *reinterpret_cast<const Header*>(bank); }

template <typename Record>
DEVICE Record from_bank(u32 first_byte) { return at<Record>(reinterpret_cast<const u8*>(bank), first_byte); }

// A record that ends past the bank comes from the copy in global memory.
template <typename Record>
DEVICE Record record(u32 list_at, u32 index = 0) {
    const u32 first_byte = list_at + index * u32(sizeof(Record));
    if (first_byte <= BANK_BYTES - sizeof(Record)) return from_bank<Record>(first_byte);
    union {
        u32 words[sizeof(Record) / sizeof(u32)];
        Record whole;
    } found;
    const u32* words = reinterpret_cast<const u32*>(header().spill + first_byte);
#pragma unroll
    for (int i = 0; i < sizeof(Record) / sizeof(u32); ++i) found.words[i] = __ldg(words + i);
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
    const auto find = [&](auto word_at) {
        const int chunk = word_at(entry.directory_at + index / CHUNK_PAGES * u32(sizeof(int)));
        const bool is_run = chunk & 1;
        return is_run ? index + (chunk >> 1) : word_at(chunk + index * u32(sizeof(int)));
    };
    // Attention's loop has time for one test, but not for one at each word.
    if (header().spill) return find([](u32 byte) { return record<int>(byte); });
    return find([](u32 byte) { return from_bank<int>(byte); });
}
