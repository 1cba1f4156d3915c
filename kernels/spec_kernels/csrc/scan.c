// The gated delta rule and Mamba2's scan over chunks and trees. inference/recurrent/scan.py gives the recurrence.
//
// The columns of a state are independent, so a task takes a tile of them down a whole tree, depth first. A row's
// output needs only its parent's state, so a leaf's state is never formed. A commit takes the same steps with the same
// code, and so a node of a tree gives the very bits that a single token does.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "recurrent.h"
#include "team.h"

enum { WIDE_TILE = 4, NO_ROW = -1 };  // A tile is that many vectors wide where the values allow it, and else one.
static const float L2_NORM_EPS = 1e-6f;

struct gates {
    float decay, write, erase, read;
};

// This mirrors `_describe_store` in scan_c.py. In a commit, each array has a first dimension of layers.
struct store {
    float *states, *keys, *values;
    struct gates *gates;
    long slots, max_rows, heads, key_heads, key_width, value_width;
};

// This mirrors `recurrent_scan` in scan_c.py.
struct scan {
    const float *queries, *keys, *values, *time_steps, *betas;
    const float *rates, *time_step_bias, *skip;
    const int64_t *parents, *slots;
    float *out;
    long query_stride, key_stride, value_stride, time_step_stride, beta_stride, rows;
    float min_time_step, max_time_step;
};

// ---- One step on one tile

// Some columns of one head's state: `key_width` rows that lie `stride` vectors apart.
struct tile {
    floats *first;
    long stride;
};

// Says which columns a task works on.
struct columns {
    const struct store *store;
    long layer, head, first, vectors;
};

static long tile_vectors(const struct store *store) { return store->value_width % (WIDE_TILE * LANES) ? 1 : WIDE_TILE; }

static long tiles_in_a_state(const struct store *store) {
    return store->heads * store->value_width / (tile_vectors(store) * LANES);
}

static struct columns columns_of(const struct store *store, long layer, long tile) {
    long first = tile * tile_vectors(store) * LANES;
    return (struct columns){store, layer, first / store->value_width, first % store->value_width, tile_vectors(store)};
}

static struct tile stored_tile(const struct columns *c, long slot) {
    static floats zeros[WIDE_TILE];  // Nothing writes to it.
    if (slot == NO_SLOT) return (struct tile){zeros, 0};
    const struct store *s = c->store;
    float *state = s->states + ((c->layer * s->slots + slot) * s->heads + c->head) * s->key_width * s->value_width;
    return (struct tile){(floats *)(state + c->first), s->value_width / LANES};
}

// Returns where a value head's keys or queries begin in a row.
static long key_offset(const struct store *store, long head) {
    return head / (store->heads / store->key_heads) * store->key_width;
}

// What was recorded of one row, for some columns.
struct token {
    const float *key;
    const floats *value;
    struct gates gates;
};

static struct token recorded_token(const struct columns *c, long row) {
    const struct store *s = c->store;
    long entry = c->layer * s->max_rows + row, head = entry * s->heads + c->head;
    const float *key = s->keys + entry * s->key_heads * s->key_width + key_offset(s, c->head);
    return (struct token){key, (const floats *)(s->values + head * s->value_width + c->first), s->gates[head]};
}

INLINE void read_vectors(long vectors, long height, struct tile state, const struct token *token, const float *query,
                         floats *update, floats *recalled) {
    floats by_key[WIDE_TILE] = {0}, by_query[WIDE_TILE] = {0};
    for (long d = 0; d < height; d++) {
        UNROLLED for (long i = 0; i < vectors; i++) {
            floats x = state.first[d * state.stride + i];
            by_key[i] += token->key[d] * x;
            by_query[i] += query[d] * x;
        }
    }
    UNROLLED for (long i = 0; i < vectors; i++) {
        update[i] = token->gates.write * token->value[i] - token->gates.erase * by_key[i];
        recalled[i] = by_query[i];
    }
}

// Finds what a token adds to the state before it, and `query @ state`. It is not inlined, so that it rounds in one way.
static __attribute__((noinline)) void read_state(const struct columns *c, struct tile state, const struct token *token,
                                                 const float *query, floats *update, floats *recalled) {
    if (c->vectors == WIDE_TILE) read_vectors(WIDE_TILE, c->store->key_width, state, token, query, update, recalled);
    else read_vectors(1, c->store->key_width, state, token, query, update, recalled);
}

INLINE void write_vectors(long vectors, long height, struct tile before, struct tile after, const float *key,
                          float decay, const floats *update) {
    floats held[WIDE_TILE];
    UNROLLED for (long i = 0; i < vectors; i++) held[i] = update[i];
    for (long d = 0; d < height; d++) {
        float factor = key[d];
        UNROLLED for (long i = 0; i < vectors; i++)
            after.first[d * after.stride + i] = decay * before.first[d * before.stride + i] + factor * held[i];
    }
}

// Forms the state after a token. `after` may be `before`.
static __attribute__((noinline)) void write_state(const struct columns *c, struct tile before, struct tile after,
                                                  const struct token *token, const floats *update) {
    long height = c->store->key_width;
    if (c->vectors == WIDE_TILE) write_vectors(WIDE_TILE, height, before, after, token->key, token->gates.decay, update);
    else write_vectors(1, height, before, after, token->key, token->gates.decay, update);
}

// ---- The forward pass

// A row's heir is the child with the most descendants. It is visited last, and overwrites its parent's tile. Only the
// other children need a new one, so a tree of N nodes holds at most 1 + log2(N) tiles at a time.
struct family {
    long heir, other_child, sibling, descendants;
};

struct walk {
    const struct store *store;
    const struct scan *scan;
    struct family *families;  // [rows]
    long *roots, num_roots;
};

static void find_families(struct walk *walk) {
    struct family *families = walk->families;
    for (long row = 0; row < walk->scan->rows; row++) {
        families[row] = (struct family){NO_ROW, NO_ROW, NO_ROW, 0};
        if (walk->scan->parents[row] == NO_PARENT) walk->roots[walk->num_roots++] = row;
    }
    for (long row = walk->scan->rows - 1; row >= 0; row--) {
        if (walk->scan->parents[row] == NO_PARENT) continue;
        struct family *parent = &families[walk->scan->parents[row]];
        parent->descendants += 1 + families[row].descendants;
        long other = row;
        if (parent->heir == NO_ROW || families[row].descendants > families[parent->heir].descendants)
            SWAP(parent->heir, other);
        if (other == NO_ROW) continue;
        families[other].sibling = parent->other_child;
        parent->other_child = other;
    }
}

static float dot(const float *a, const float *b, long width) {
    floats sums = {0};
    long d = 0;
    for (; d + LANES <= width; d += LANES) sums += *(const floats *)(a + d) * *(const floats *)(b + d);
    float sum = sum_of_lanes(sums);
    for (; d < width; d++) sum += a[d] * b[d];
    return sum;
}

static void record_row(const void *job, long row) {
    const struct store *store = ((const struct walk *)job)->store;
    const struct scan *scan = ((const struct walk *)job)->scan;
    long width = store->key_width, keys_width = store->key_heads * width, values_width = store->heads * store->value_width;
    const float *keys = scan->keys + row * scan->key_stride, *queries = scan->queries + row * scan->query_stride;
    memcpy(store->keys + row * keys_width, keys, keys_width * sizeof(float));
    memcpy(store->values + row * values_width, scan->values + row * scan->value_stride, values_width * sizeof(float));

    for (long head = 0; head < store->heads; head++) {
        float raw = scan->time_steps[row * scan->time_step_stride + head] + scan->time_step_bias[head];
        float softplus = MAX(0, raw) + log1pf(expf(-fabsf(raw)));
        float time_step = MIN(scan->max_time_step, MAX(scan->min_time_step, softplus));
        struct gates gates = {.decay = expf(scan->rates[head] * time_step), .write = time_step, .erase = 0, .read = 1};
        if (scan->betas) {
            const float *key = keys + key_offset(store, head), *query = queries + key_offset(store, head);
            float key_scale = 1 / sqrtf(dot(key, key, width) + L2_NORM_EPS);
            gates.write = key_scale / (1 + expf(-scan->betas[row * scan->beta_stride + head]));
            gates.erase = gates.write * key_scale * gates.decay;
            gates.read = 1 / sqrtf((dot(query, query, width) + L2_NORM_EPS) * width);
        }
        store->gates[row * store->heads + head] = gates;
    }
}

// Writes the outputs of a row and all its descendants. `before` is the state before that row, and is left as it is.
static void visit(const struct walk *walk, const struct columns *c, long row, struct tile before) {
    const struct store *store = walk->store;
    const struct scan *scan = walk->scan;
    _Alignas(CACHE_LINE) floats own[store->key_width * c->vectors];
    struct tile after = {own, c->vectors};
    for (;; row = walk->families[row].heir, before = after) {
        struct token token = recorded_token(c, row);
        const float *query = scan->queries + row * scan->query_stride + key_offset(store, c->head);
        floats update[WIDE_TILE], recalled[WIDE_TILE];
        read_state(c, before, &token, query, update, recalled);

        float overlap = dot(query, token.key, store->key_width);
        floats *out = (floats *)(scan->out + (row * store->heads + c->head) * store->value_width + c->first);
        for (long i = 0; i < c->vectors; i++) {
            floats from_state = token.gates.decay * recalled[i] + overlap * update[i];
            out[i] = token.gates.read * from_state + scan->skip[c->head] * token.value[i];
        }

        if (walk->families[row].heir == NO_ROW) return;
        write_state(c, before, after, &token, update);
        for (long child = walk->families[row].other_child; child != NO_ROW; child = walk->families[child].sibling)
            visit(walk, c, child, after);
    }
}

// The tasks go by tile first, so that each thread gets its share of a long chunk.
static void scan_tile(const void *job, long task) {
    const struct walk *walk = job;
    long root = walk->roots[task % walk->num_roots];
    struct columns columns = columns_of(walk->store, 0, task / walk->num_roots);
    visit(walk, &columns, root, stored_tile(&columns, walk->scan->slots[root]));
}

static long scan_rows(struct team *team, const void *job) {
    const struct walk *walk = job;
    parallel_for(team, walk->scan->rows, record_row, walk);
    parallel_for(team, walk->num_roots * tiles_in_a_state(walk->store), scan_tile, walk);
    return 1;
}

// Returns 0 if there is no memory to work in.
long recurrent_scan(const struct store *store, const struct scan *scan, long threads) {
    struct family *families = malloc(scan->rows * (sizeof(struct family) + sizeof(long)));
    if (!families) return 0;
    struct walk walk = {store, scan, families, (long *)(families + scan->rows), 0};
    find_families(&walk);
    run_with_team(threads, scan_rows, &walk);
    free(families);
    return 1;
}

// ---- The commit

struct commit {
    const struct store *store;
    const struct paths *paths;
    long layers;
};

static void commit_tile(const void *job, long task) {
    const struct commit *commit = job;
    const struct paths *paths = commit->paths;
    long tiles = tiles_in_a_state(commit->store), path = task / tiles % paths->count;
    struct columns columns = columns_of(commit->store, task / tiles / paths->count, task % tiles);
    struct tile before = stored_tile(&columns, paths->sources[path]);
    struct tile after = stored_tile(&columns, paths->destinations[path]);
    for (long step = 0; step < paths->lengths[path]; step++, before = after) {
        struct token token = recorded_token(&columns, paths->rows[paths->starts[path] + step]);
        floats update[WIDE_TILE], unused[WIDE_TILE];
        read_state(&columns, before, &token, token.key, update, unused);
        write_state(&columns, before, after, &token, update);
    }
}

static long commit_tiles(struct team *team, const void *job) {
    const struct commit *commit = job;
    parallel_for(team, commit->layers * commit->paths->count * tiles_in_a_state(commit->store), commit_tile, job);
    return 1;
}

void commit_states(const struct store *store, const struct paths *paths, long layers, long threads) {
    run_with_team(threads, commit_tiles, &(struct commit){store, paths, layers});
}
