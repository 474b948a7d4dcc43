// What the host gets of a sampled row. qdequant/models/engine/samples.py describes it.
#pragma once

struct Sample {
    int token;
    int match_length;
    float logprob;
    int top_tokens[MAX_LOGPROBS];
    float top_logprobs[MAX_LOGPROBS];
};
