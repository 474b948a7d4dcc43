// Each slot's latest tokens, in a ring by position. qdequant/models/engine/history.py describes the arrays.
#pragma once
#include "../../common/dependent.cuh"

DEVICE int& token_at(const History& history, int slot, int position) {
    return history.tokens[u64(slot) * history.size + (position & (history.size - 1))];
}
