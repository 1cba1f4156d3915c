// Does the bookkeeping of a decode step's draft trees. The reference implementations in inference/ give the shapes.
// The work is tiny, but the target's forward pass has evicted the CPU's caches, so each distinct torch operation would
// first wait tens of microseconds for its code to load.
#include "tree_ops.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

void locate_rows(const int64_t *page_table, const int64_t *context_lens, const int64_t *query_starts, int64_t *owners,
                 int64_t *slots, long batch, long table_width, long page_size, long earlier_nodes, long rows) {
    for (long b = 0; b < batch; b++, page_table += table_width) {
        for (long row = query_starts[b]; row < query_starts[b + 1]; row++) {
            owners[row] = b;
            slots[row] = slot_of(page_table, page_size, context_lens[b] + earlier_nodes + row - query_starts[b]);
        }
    }
    for (long row = query_starts[batch]; row < rows; row++) {
        owners[row] = batch - 1;
        slots[row] = 0;
    }
}

void mark_ancestors(const int64_t *parents, bool *marks, long batch, long nodes) {
    for (long row = 0; row < batch * nodes; row++) {
        long node = row % nodes;
        if (parents[row] < node) memcpy(marks + row * nodes, marks + (row - node + parents[row]) * nodes, nodes);
        else memset(marks + row * nodes, 0, nodes);
        marks[row * nodes + node] = true;
    }
}

// Counts the nodes that are likelier than `node`, or as likely and earlier. `logprobs` are cumulative in this file.
static long rank_of(long node, const float *logprobs, long nodes) {
    long rank = 0;
    for (long n = 0; n < nodes; n++) {
        rank += n < node ? logprobs[n] >= logprobs[node] : logprobs[n] > logprobs[node];
    }
    return rank;
}

void rank_nodes(const float *logprobs, int64_t *ranks, long batch, long nodes) {
    for (long row = 0; row < batch * nodes; row++) {
        long node = row % nodes;
        ranks[row] = rank_of(node, logprobs + row - node, nodes);
    }
}

void best_nodes(const int64_t *tokens, const int64_t *parents, const int64_t *depths, const float *logprobs,
                int64_t *new_tokens, int64_t *new_parents, int64_t *new_depths, float *new_logprobs,
                long batch, long nodes, long size) {
    long new_indices[nodes];
    for (long b = 0; b < batch; b++) {
        for (long n = 0, kept = 0; n < nodes && kept < size; n++) {
            new_indices[n] = kept;
            if (rank_of(n, logprobs + b * nodes, nodes) >= size) continue;
            long from = b * nodes + n;
            long to = b * size + kept++;
            new_tokens[to] = tokens[from];
            new_parents[to] = new_indices[parents[from]];
            new_depths[to] = depths[from];
            new_logprobs[to] = logprobs[from];
        }
    }
}

void likeliest_first(const int64_t *tokens, const int64_t *parents, const int64_t *depths, const float *logprobs,
                     const int64_t *counts, int64_t *new_tokens, int64_t *new_parents, int64_t *new_depths,
                     float *new_logprobs, long batch, long nodes, long size) {
    long ranks[nodes];
    for (long b = 0; b < batch; b++) {
        for (long n = 0; n < nodes; n++) {
            ranks[n] = rank_of(n, logprobs + b * nodes, nodes);
            if (ranks[n] >= size) continue;
            long from = b * nodes + n;
            long to = b * size + ranks[n];
            new_tokens[to] = tokens[from];
            new_parents[to] = ranks[parents[from]];
            new_depths[to] = depths[from];
            new_logprobs[to] = ranks[n] < counts[b] ? logprobs[from] : -INFINITY;
        }
    }
}

struct candidate {
    float score;
    int32_t node;  // in the whole batch
};

static int likelier_first(const void *left, const void *right) {
    const struct candidate *a = left, *b = right;
    return a->score == b->score ? a->node - b->node : a->score > b->score ? -1 : 1;
}

void share_budget(const float *logprobs, const float *log_calibrations, const float *costs, int64_t *counts,
                  float *predicted, int64_t *ranks, struct candidate *drafts, long batch, long nodes, long max_nodes) {
    long num_drafts = 0;
    for (long b = 0; b < batch; b++) {
        for (long node = b * nodes + 1; node < (b + 1) * nodes; node++) {
            drafts[num_drafts++] = (struct candidate){logprobs[node] + log_calibrations[b], node};
        }
    }
    qsort(drafts, num_drafts, sizeof *drafts, likelier_first);

    long num_kept = 0;
    double gain = 0, best_profit = -costs[0];
    for (long n = 1; n <= num_drafts && n <= max_nodes; n++) {
        gain += expf(fminf(drafts[n - 1].score, 0));
        if (gain - costs[n] <= best_profit) continue;
        best_profit = gain - costs[n];
        num_kept = n;
    }

    long num_ranked[batch];
    for (long b = 0; b < batch; b++) {
        counts[b] = num_ranked[b] = 1;
        predicted[b] = ranks[b * nodes] = 0;
    }
    for (long place = 0; place < num_drafts; place++) {
        long b = drafts[place].node / nodes;
        ranks[b * nodes + num_ranked[b]++] = 1 + place / batch;
        if (place >= num_kept || drafts[place].score == -INFINITY) continue;
        counts[b]++;
        predicted[b] += expf(logprobs[drafts[place].node]);
    }
}

// Each row holds the `first` nodes of one tree and then the other's, whose parents still count from its own root.
void merge_trees(const int64_t *tokens, int64_t *parents, float *logprobs, long batch, long first, long nodes) {
    long new_indices[nodes];
    for (long b = 0; b < batch; b++, tokens += nodes, parents += nodes, logprobs += nodes) {
        new_indices[first] = 0;
        logprobs[first] = -INFINITY;
        for (long n = first + 1; n < nodes; n++) {
            new_indices[n] = n;
            parents[n] = new_indices[first + parents[n]];
            for (long match = 1; match < first && logprobs[n] > -INFINITY; match++) {
                if (parents[match] != parents[n] || tokens[match] != tokens[n]) continue;
                if (logprobs[match] == -INFINITY) continue;
                // The probabilities p and q of the same path combine to p + q * (1 - p).
                double combined = log(exp(logprobs[match]) - exp(logprobs[n]) * expm1(logprobs[match]));
                logprobs[match] = fmaxf(logprobs[match], combined);
                new_indices[n] = match;
                logprobs[n] = -INFINITY;
            }
        }
        // Rounding must not leave a child likelier than its parent.
        for (long n = 1; n < nodes; n++) logprobs[n] = fminf(logprobs[n], logprobs[parents[n]]);
    }
}

void longest_path(const int64_t *tokens, const int64_t *parents, const int64_t *depths, const int64_t *choices,
                  const int64_t *stop_ids, const int64_t *remaining_tokens, int64_t *paths, int64_t *lengths,
                  long batch, long nodes, long stops, long max_depth) {
    bool accepted[nodes];
    for (long b = 0; b < batch; b++, tokens += nodes, parents += nodes, depths += nodes, choices += nodes) {
        long last = 0;
        accepted[0] = true;
        for (long n = 1; n < nodes; n++) {
            accepted[n] = accepted[parents[n]] && tokens[n] == choices[parents[n]] && depths[n] < remaining_tokens[b];
            for (long s = 0; s < stops; s++) accepted[n] &= tokens[n] != stop_ids[b * stops + s];
            if (accepted[n] && depths[n] > depths[last]) last = n;
        }
        lengths[b] = depths[last] + 1;
        for (long level = max_depth; level >= 0; level--) {
            paths[b * (max_depth + 1) + level] = level < lengths[b] ? last : 0;
            if (level < lengths[b]) last = parents[last];
        }
    }
}

void pack_paths(const int64_t *paths, const int64_t *lengths, int64_t *starts, int64_t *offsets,
                long batch, long depth) {
    long count = 0;
    starts[0] = 0;
    for (long b = 0; b < batch; b++) {
        for (long level = 1; level < lengths[b]; level++) offsets[count++] = paths[b * (depth + 1) + level] - 1;
        starts[b + 1] = count;
    }
    while (count < batch * depth) offsets[count++] = -1;
}

// An entry never lies before its destination, so moving them in order overwrites none that is still needed.
void move_kv(char *cache, const int64_t *page_table, const int64_t *context_lens, const int64_t *starts,
             const int64_t *offsets, long layers, long pages, long page_size, long slot_bytes, long batch,
             long table_width) {
    for (long b = 0; b < batch; b++, page_table += table_width) {
        for (long level = 0; level < starts[b + 1] - starts[b]; level++) {
            long from = slot_of(page_table, page_size, context_lens[b] + 1 + offsets[starts[b] + level]);
            long to = slot_of(page_table, page_size, context_lens[b] + 1 + level);
            for (long slot = 0; from != to && slot < layers * pages * page_size; slot += pages * page_size)
                memcpy(cache + (slot + to) * slot_bytes, cache + (slot + from) * slot_bytes, slot_bytes);
        }
    }
}
