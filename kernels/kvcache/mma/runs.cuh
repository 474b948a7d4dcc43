// The stretches of a view as steps of whole tiles. A tile that straddles two stretches is taken in both.
#pragma once
#include "teams.cuh"

enum class Stretch { SINK, OLD, RECENT, OWN };

// The ages at which a column sees a position: how far its own lies past that one.
struct Ages {
    int least, end;
};

// Positions [begin, end) in formats K and V, as steps of N tiles that are numbered from `first_step`.
template <Stretch STRETCH, typename K, typename V, int N>
struct Run {
    using KeyFormat = K;
    using ValueFormat = V;
    static constexpr int TILES = N, STEP = N * TILE;
    static constexpr int VALUES_AT = TilePair<K::TILE_BYTES, V::TILE_BYTES>::VALUES_AT;
    static constexpr int PAIR_BYTES = TilePair<K::TILE_BYTES, V::TILE_BYTES>::BYTES, STEP_BYTES = N * PAIR_BYTES;
    int begin, end, first_step, first_position;

    // Steps are aligned in memory, where `begin` is token number `token`.
    DEVICE Run(int begin, int end, int first_step, u32 token)
        : begin(begin), end(end), first_step(first_step), first_position(begin - token % STEP) {}

    DEVICE int end_step() const { return first_step + (begin < end ? u32(end - first_position + STEP - 1) / STEP : 0); }
    DEVICE int position(int step) const { return first_position + (step - first_step) * STEP; }
    DEVICE bool has(int position) const { return begin <= position && position < end; }

    DEVICE bool needs_mask(const VisibleRange& view, int position) const {
        if (RING_BY_ROW && position < view.old_end && position + STEP > view.recent_begin) return true;
        return position < max(begin, view.common_begin) || position > min(end, view.common_end) - STEP;
    }

    static DEVICE Ages ages(const Columns& columns, const VisibleRange& view, int position) {
        Ages ages = {-columns.lookahead, columns.window};
        if (RING_BY_ROW && STRETCH == Stretch::OLD && position >= view.recent_begin) ages.least = view.ring_rows;
        if (RING_BY_ROW && STRETCH == Stretch::RECENT) ages.end = min(ages.end, view.ring_rows);
        return ages;
    }
};

// Steps of one tile keep the stages small where the tiles are wide, and few.
using SinkTokenRun = Run<Stretch::SINK, Keys::SinkTokens, Values::SinkTokens, 1>;
using OldRun = Run<Stretch::OLD, Keys::Old, Values::Old, STEP_TILES>;
using RecentRun = Run<Stretch::RECENT, Keys::Recent, Values::Recent, 1>;
using FreshRun = Run<Stretch::OWN, Keys::Fresh, Values::Fresh, PREFILLS ? STEP_TILES : 1>;

struct Runs {
    SinkTokenRun sink_tokens;
    OldRun old;
    RecentRun recent;
    FreshRun fresh;

    DEVICE Runs(const VisibleRange& view, u32 first_fresh_row)
        : sink_tokens(view.begin, view.old_begin, 0, view.begin),
          old(view.old_begin, view.old_end, sink_tokens.end_step(), view.old_begin),
          recent(view.recent_begin, view.fresh_begin, old.end_step(), view.recent_begin),
          fresh(view.fresh_begin, view.end, recent.end_step(), first_fresh_row) {}
};
