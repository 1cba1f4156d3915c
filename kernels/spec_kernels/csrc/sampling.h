// Finds a drafter's likeliest tokens.
#pragma once
#include "team.h"
#include "vector.h"

enum { MAX_SAMPLING_BLOCK = 64 };  // tokens

// The shapes are those of `top_drafts` in inference/sampling/gumbel.py.
struct top_drafts_call {
    const float *logits, *temperatures;
    const int64_t *seeds, *positions, *token_ids;
    float *noise;  // This has room for [batch, vocab_size + MAX_SAMPLING_BLOCK], or is NULL for no noise.
    float *logprobs;
    int64_t *drafts;
    long batch, nodes, vocab_size, top_k;
    float min_logprob;
};

void find_top_drafts(struct team *team, const struct top_drafts_call *call);
