// Runs a head's or a draft model's whole draft, and its update after a step, each in one call.
//
// A draft is a few passes of a fraction of a millisecond each, so Python between them would take longer than they do.
// draft_network.py describes the network, and the drafters' `grow_tree` is the reference for the tree.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "llama_layers.h"
#include "sampling.h"

enum { MAX_TAPS = 16, MAX_LEVEL_NODES = 256 };  // No whole tree has more nodes than that.

// This mirrors `NativeDrafter` in draft_network.py. Any matrix or norm but `output` may be NULL, for none.
struct network {
    const struct layer_stack *stack;
    const char *embeddings;  // [embedding_rows, D]
    const float *embedding_norm, *state_norm, *residual_norm, *final_norm, *joined_taps_norm;
    const float *tap_norms[MAX_TAPS];
    const struct matrix *join, *tap_join, *output;
    const int64_t *token_ids;  // [Vd]
    float *states;  // [requests, D]: the state from which each request's next draft begins
    long embedding_rows, embeddings_are_bfloat16, taps, feeds_back_normed;
    long root_is_cached;  // 1 for a draft model. A head's entry for a token lies one position before that token.
    float embedding_scale;
};

// This mirrors `_describe_requests` in draft_network.py.
struct requests {
    const int64_t *page_table, *context_lens, *rows;
    long batch, table_width;
};

static long width_of(const struct network *network) { return network->stack->layers->out->outputs; }

static void embed(const struct network *network, int64_t token, float *out) {
    long width = width_of(network);
    long first = MIN(token, network->embedding_rows - 1) * width;  // Another model may pad the vocabulary further.
    if (network->embeddings_are_bfloat16) {
        const uint16_t *row = (const uint16_t *)network->embeddings + first;
        for (long d = 0; d < width; d++) memcpy(out + d, &(uint32_t){(uint32_t)row[d] << 16}, sizeof(float));
    } else {
        memcpy(out, (const float *)network->embeddings + first, width * sizeof(float));
    }
    if (network->embedding_norm) normalise(out, network->embedding_norm, out, width, network->stack->eps);
    else for (long d = 0; d < width; d++) out[d] *= network->embedding_scale;
}

// Advances each state [rows, D] by one token. `work` has room for [rows, 2 * D].
static long advance(struct team *team, const struct network *network, const struct pass *pass, const int64_t *tokens,
                    float *states, float *work) {
    long rows = pass->rows, width = width_of(network);
    float eps = network->stack->eps;
    long reads_embeddings_beside = network->stack->layers->qkv->inputs > width;
    for (long row = 0; row < rows; row++) {
        float *state = states + row * width;
        if (network->join) {
            embed(network, tokens[row], work + 2 * row * width);
            normalise(state, network->state_norm, work + (2 * row + 1) * width, width, eps);
        } else if (reads_embeddings_beside) {
            embed(network, tokens[row], work + row * width);
            normalise(state, network->residual_norm, state, width, eps);
        } else {
            embed(network, tokens[row], state);
        }
    }
    if (network->join && !multiply(team, network->join, work, states, rows, 0)) return 0;
    if (!apply_layers(team, network->stack, pass, states, work)) return 0;
    for (long row = 0; network->feeds_back_normed && row < rows; row++)
        normalise(states + row * width, network->final_norm, states + row * width, width, eps);
    return 1;
}

// ---- The update after a prefill or a step

struct update {
    const struct network *network;
    const struct requests *requests;
    const float *const *hidden_states;  // for each tap, [T, D]
    const int64_t *tokens;  // [T]
    const int64_t *query_starts;  // [B + 1]
};

static long apply_update(struct team *team, const void *arguments) {
    const struct update *update = arguments;
    const struct network *network = update->network;
    const struct requests *requests = update->requests;
    long width = width_of(network), joined_width = network->taps * width;
    const int64_t *starts = update->query_starts;
    long rows = starts[requests->batch];
    if (!rows) return 1;

    int64_t *positions = malloc(rows * (sizeof(int64_t) + (width + MAX(2 * width, joined_width)) * sizeof(float)));
    if (!positions) return 0;
    for (long b = 0; b < requests->batch; b++)
        for (long row = starts[b]; row < starts[b + 1]; row++) positions[row] = requests->context_lens[b] + row - starts[b];
    float *states = (float *)(positions + rows), *work = states + rows * width;
    float *joined = network->tap_join ? work : states;
    for (long row = 0; row < rows; row++) {
        float *out = joined + row * joined_width;
        for (long tap = 0; tap < network->taps; tap++) {
            const float *hidden = update->hidden_states[tap] + row * width;
            normalise(hidden, network->tap_norms[tap], out + tap * width, width, network->stack->eps);
        }
        if (network->joined_taps_norm) normalise(out, network->joined_taps_norm, out, joined_width, network->stack->eps);
    }
    struct pass pass = {
        .page_table = requests->page_table, .context_lens = requests->context_lens, .query_starts = starts,
        .positions = positions, .batch = requests->batch, .table_width = requests->table_width, .rows = rows,
    };
    long ok = !network->tap_join || multiply(team, network->tap_join, joined, states, rows, 0);
    ok = ok && advance(team, network, &pass, update->tokens, states, work);
    for (long b = 0; ok && b < requests->batch; b++) {
        if (starts[b] == starts[b + 1]) continue;
        const float *last = states + (starts[b + 1] - 1) * width;
        memcpy(network->states + requests->rows[b] * width, last, width * sizeof(float));
    }
    free(positions);
    return ok;
}

// Caches the committed tokens, and keeps each request's state after its last. Returns 0 if there is no memory.
long extend_draft_network(const struct network *network, const struct requests *requests,
                          const float *const *hidden_states, const int64_t *tokens, const int64_t *query_starts,
                          long threads) {
    return run_with_team(threads, apply_update, &(struct update){network, requests, hidden_states, tokens, query_starts});
}

// ---- The draft

// This mirrors `draft` in draft_network.py.
struct plan {
    const int64_t *roots;  // [B]
    const float *temperatures;  // [B], or NULL for no noise
    const int64_t *seeds;  // [B]
    const int64_t *widths;  // [depth - 1]: how many nodes are expanded at each depth
    int64_t *tokens, *parents, *depths;  // These and `scores` are the result, each [B, nodes].
    float *scores;
    long nodes, depth, top_k, level_nodes;
    float min_logprob;
    // `DraftPlan` explains these two.
    float min_best_probability, min_total_probability;
};

struct draft {
    const struct network *network;
    const struct requests *requests;
    const struct plan *plan;
    long widest;  // of the frontiers
    // The frontier is the nodes that are expanded next. They lie together in the result.
    long first_node, width;
    long speculative;  // the nodes that have been expanded, and so have entries in the cache
    float *states, *next_states, *work, *logits, *noise, *logprobs;
    int64_t *draft_ids, *tokens, *positions, *context_lens, *query_starts;
    char *ancestors, *next_ancestors;  // [B, width, speculative]
};

// Finds the `top_k` likeliest children of each node of the frontier.
static long score_frontier(struct team *team, struct draft *d, long depth) {
    const struct network *network = d->network;
    const struct plan *plan = d->plan;
    long batch = d->requests->batch, rows = batch * d->width, width = width_of(network);
    const float *final_norm = network->feeds_back_normed ? NULL : network->final_norm;
    for (long row = 0; row < rows; row++)
        normalise(d->states + row * width, final_norm, d->work + row * width, width, network->stack->eps);
    if (!multiply(team, network->output, d->work, d->logits, rows, 0)) return 0;
    for (long b = 0; b < batch; b++) d->positions[b] = d->requests->context_lens[b] + depth;
    struct top_drafts_call call = {
        d->logits, plan->temperatures, plan->seeds, d->positions, network->token_ids, plan->temperatures ? d->noise : NULL,
        d->logprobs, d->draft_ids, batch, d->width, network->output->outputs, plan->top_k, plan->min_logprob,
    };
    find_top_drafts(team, &call);
    return 1;
}

// Tells whether one request's `width` nodes from `first` on are together too unlikely to have children.
static int has_ended(const struct plan *plan, long request, long first, long width) {
    float total = 0;
    for (long node = 0; node < width; node++) total += expf(plan->scores[request * plan->nodes + first + node]);
    return total < plan->min_total_probability;
}

// Writes one request's `count` likeliest children, in order, as the nodes from `first` on.
static void keep_best_children(const struct draft *d, long request, long depth, long first, long count) {
    const struct plan *plan = d->plan;
    const float *parent_scores = plan->scores + request * plan->nodes + d->first_node;
    long first_child = request * d->width * plan->top_k;
    // Each parent's children are in order already, so this merges sorted lists.
    long taken[MAX_LEVEL_NODES] = {0};
    int is_padding = has_ended(plan, request, d->first_node, d->width);
    for (long node = request * plan->nodes + first, end = node + count; node < end; node++) {
        long best = -1;
        for (long parent = 0; parent < d->width; parent++) {
            if (taken[parent] == plan->top_k) continue;
            float score = parent_scores[parent] + d->logprobs[first_child + parent * plan->top_k + taken[parent]];
            if (best >= 0 && score <= plan->scores[node]) continue;
            best = parent;
            plan->scores[node] = score;
        }
        plan->tokens[node] = d->network->token_ids[d->draft_ids[first_child + best * plan->top_k + taken[best]++]];
        plan->parents[node] = d->first_node + best;
        plan->depths[node] = depth;
        if (is_padding) plan->scores[node] = -INFINITY;
    }
}

// Tells whether the batch's `width` nodes from `first` on are too unlikely to be expanded.
static int is_too_unlikely(const struct draft *d, long first, long width) {
    const struct plan *plan = d->plan;
    long batch = d->requests->batch, ended = 0;
    float best = 0;
    for (long b = 0; b < batch; b++) {
        best += expf(plan->scores[b * plan->nodes + first]);
        ended += has_ended(plan, b, first, width);
    }
    return best < batch * plan->min_best_probability || ended == batch;
}

// Makes the `width` nodes from `first` on the frontier, and runs the network on them.
static long expand(struct team *team, struct draft *d, long depth, long first, long width) {
    const struct plan *plan = d->plan;
    const struct requests *requests = d->requests;
    long state_width = width_of(d->network), speculative = d->speculative + width;
    for (long row = 0; row < requests->batch * width; row++) {
        long request = row / width, node = request * plan->nodes + first + row % width;
        long parent_row = request * d->width + plan->parents[node] - d->first_node;
        d->tokens[row] = plan->tokens[node];
        d->positions[row] = d->context_lens[request] + depth - 1;
        memcpy(d->next_states + row * state_width, d->states + parent_row * state_width, state_width * sizeof(float));
        char *ancestors = d->next_ancestors + row * speculative;
        memcpy(ancestors, d->ancestors + parent_row * d->speculative, d->speculative);
        memset(ancestors + d->speculative, 0, width);
        ancestors[d->speculative + row % width] = 1;
    }
    SWAP(d->states, d->next_states);
    SWAP(d->ancestors, d->next_ancestors);
    d->first_node = first;
    d->width = width;
    d->speculative = speculative;
    for (long b = 0; b <= requests->batch; b++) d->query_starts[b] = b * width;
    struct pass pass = {
        .page_table = requests->page_table, .context_lens = d->context_lens, .query_starts = d->query_starts,
        .positions = d->positions, .ancestors = d->ancestors, .batch = requests->batch,
        .table_width = requests->table_width, .rows = requests->batch * width, .max_tree_size = speculative,
        .earlier_nodes = speculative - width,
    };
    return advance(team, d->network, &pass, d->tokens, d->states, d->work);
}

static long grow_tree(struct team *team, struct draft *d) {
    const struct plan *plan = d->plan;
    long nodes = 1;
    for (long depth = 1;; depth++) {
        if (!score_frontier(team, d, depth)) return 0;
        long count = MIN(plan->level_nodes, d->width * plan->top_k);
        for (long b = 0; b < d->requests->batch; b++) keep_best_children(d, b, depth, nodes, count);
        if (depth == plan->depth || is_too_unlikely(d, nodes, plan->widths[depth - 1])) return depth;
        if (!expand(team, d, depth, nodes, plan->widths[depth - 1])) return 0;
        nodes += count;
    }
}

// Returns the next `bytes` of an allocation, or with a NULL `base` only counts them.
static void *carve(char *base, long *used, long bytes) {
    void *start = base ? base + *used : NULL;
    *used += CEIL(bytes, CACHE_LINE) * CACHE_LINE;
    return start;
}

static long lay_out(struct draft *d, char *base) {
    long batch = d->requests->batch, rows = batch * d->widest, vocab_size = d->network->output->outputs, used = 0;
    long state_bytes = rows * width_of(d->network) * sizeof(float);
    d->states = carve(base, &used, state_bytes);
    d->next_states = carve(base, &used, state_bytes);
    d->work = carve(base, &used, 2 * state_bytes);
    d->logits = carve(base, &used, rows * vocab_size * sizeof(float));
    d->noise = carve(base, &used, batch * (vocab_size + MAX_SAMPLING_BLOCK) * sizeof(float));
    d->logprobs = carve(base, &used, rows * d->plan->top_k * sizeof(float));
    d->draft_ids = carve(base, &used, rows * d->plan->top_k * sizeof(int64_t));
    d->tokens = carve(base, &used, rows * sizeof(int64_t));
    d->positions = carve(base, &used, rows * sizeof(int64_t));
    d->context_lens = carve(base, &used, batch * sizeof(int64_t));
    d->query_starts = carve(base, &used, (batch + 1) * sizeof(int64_t));
    d->ancestors = carve(base, &used, rows * d->widest * d->plan->depth);
    d->next_ancestors = carve(base, &used, rows * d->widest * d->plan->depth);
    return used;
}

static long apply_draft(struct team *team, const void *arguments) {
    struct draft d = *(const struct draft *)arguments;
    const struct plan *plan = d.plan;
    for (long level = 0; level < plan->depth - 1; level++) d.widest = MAX(d.widest, plan->widths[level]);
    char *memory = aligned_alloc(CACHE_LINE, lay_out(&d, NULL));
    if (!memory) return 0;
    lay_out(&d, memory);
    long width = width_of(d.network);
    for (long b = 0; b < d.requests->batch; b++) {
        memcpy(d.states + b * width, d.network->states + d.requests->rows[b] * width, width * sizeof(float));
        d.context_lens[b] = d.requests->context_lens[b] + d.network->root_is_cached;
        long root = b * plan->nodes;
        plan->tokens[root] = plan->roots[b];
        plan->parents[root] = plan->depths[root] = plan->scores[root] = 0;
    }
    long depth = grow_tree(team, &d);
    free(memory);
    return depth;
}

// Grows each request's tree a depth at a time. Returns the depth that it reached, or 0 if there is no memory.
long draft_tree(const struct network *network, const struct requests *requests, const struct plan *plan, long threads) {
    return run_with_team(threads, apply_draft, &(struct draft){network, requests, plan, .widest = 1, .width = 1});
}
