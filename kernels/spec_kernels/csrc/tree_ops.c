// The bookkeeping of a step's trees; the twins give the shapes. It is next to no work. But the target's pass has
// emptied the caches, so each kind of torch operation that it took would first wait tens of microseconds for its code.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static long slot_of(long entry, const int64_t *pages, long page_size) {
    return pages[entry / page_size] * page_size + entry % page_size;
}

void slots_after(const int64_t *page_table, const int64_t *context, int64_t *slots,
                 long batch, long table_width, long page_size, long start, long end) {
    for (long b = 0; b < batch; b++, page_table += table_width) {
        for (long n = start; n < end; n++) *slots++ = slot_of(context[b] + n, page_table, page_size);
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

static long rank_of(long node, const float *scores, long nodes) {
    long rank = 0;
    for (long n = 0; n < nodes; n++) rank += n < node ? scores[n] >= scores[node] : scores[n] > scores[node];
    return rank;
}

void rank_nodes(const float *scores, int64_t *ranks, long batch, long nodes) {
    for (long row = 0; row < batch * nodes; row++) ranks[row] = rank_of(row % nodes, scores + row - row % nodes, nodes);
}

void best_nodes(const int64_t *tokens, const int64_t *parents, const int64_t *depths, const float *scores,
                int64_t *new_tokens, int64_t *new_parents, int64_t *new_depths, float *new_scores,
                long batch, long nodes, long size) {
    long places[nodes];
    for (long b = 0; b < batch; b++) {
        for (long n = 0, kept = 0; n < nodes && kept < size; n++) {
            places[n] = kept;
            if (rank_of(n, scores + b * nodes, nodes) >= size) continue;
            long from = b * nodes + n, to = b * size + kept++;
            new_tokens[to] = tokens[from], new_parents[to] = places[parents[from]];
            new_depths[to] = depths[from], new_scores[to] = scores[from];
        }
    }
}

// Each row holds the `first` nodes of one tree and then the other's, whose parents still count from its own root.
void merge_trees(const int64_t *tokens, int64_t *parents, float *scores, long batch, long first, long nodes) {
    long homes[nodes];
    for (long b = 0; b < batch; b++, tokens += nodes, parents += nodes, scores += nodes) {
        homes[first] = 0, scores[first] = -INFINITY;
        for (long n = first + 1; n < nodes; n++) {
            homes[n] = n, parents[n] = homes[first + parents[n]];
            for (long twin = 1; twin < first && scores[n] > -INFINITY; twin++) {
                if (parents[twin] != parents[n] || tokens[twin] != tokens[n] || scores[twin] == -INFINITY) continue;
                scores[twin] = fmaxf(scores[twin], log(exp(scores[twin]) - exp(scores[n]) * expm1(scores[twin])));
                homes[n] = twin, scores[n] = -INFINITY;
            }
        }
        for (long n = 1; n < nodes; n++) scores[n] = fminf(scores[n], scores[parents[n]]);
    }
}

void longest_path(const int64_t *tokens, const int64_t *parents, const int64_t *depths, const int64_t *choices,
                  const int64_t *stop_ids, const int64_t *budgets, int64_t *paths, int64_t *lengths,
                  long batch, long nodes, long stops, long max_depth) {
    bool accepted[nodes];
    for (long b = 0; b < batch; b++, tokens += nodes, parents += nodes, depths += nodes, choices += nodes) {
        long last = 0;
        accepted[0] = true;
        for (long n = 1; n < nodes; n++) {
            accepted[n] = accepted[parents[n]] && tokens[n] == choices[parents[n]] && depths[n] < budgets[b];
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

void pack_paths(const int64_t *paths, const int64_t *lengths, int64_t *starts, int64_t *offsets, long batch, long depth) {
    long count = starts[0] = 0;
    for (long b = 0; b < batch; b++) {
        for (long level = 1; level < lengths[b]; level++) offsets[count++] = paths[b * (depth + 1) + level] - 1;
        starts[b + 1] = count;
    }
    while (count < batch * depth) offsets[count++] = -1;
}

// A node lies no earlier than its new place, so moving them in order overwrites none that is still needed.
void move_kv(char *cache, const int64_t *page_table, const int64_t *context, const int64_t *starts,
             const int64_t *offsets, long layers, long pages, long page_size, long bytes, long batch, long table_width) {
    for (long b = 0; b < batch; b++, page_table += table_width) {
        for (long level = 0; level < starts[b + 1] - starts[b]; level++) {
            long from = slot_of(context[b] + 1 + offsets[starts[b] + level], page_table, page_size);
            long to = slot_of(context[b] + 1 + level, page_table, page_size);
            for (long slot = 0; from != to && slot < layers * pages * page_size; slot += pages * page_size)
                memcpy(cache + (slot + to) * bytes, cache + (slot + from) * bytes, bytes);
        }
    }
}
