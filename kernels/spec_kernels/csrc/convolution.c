// The causal convolution of a recurrent layer, along parent links, and the commit of its history.
#include <string.h>

#include "recurrent.h"
#include "team.h"

// Fewer rows than this are done sooner than other threads can be started.
enum { ROWS_WORTH_A_TEAM = 32 };

// This mirrors convolution_c.py. The number of channels is a multiple of LANES.
struct convolution {
    const float *inputs, *taps, *bias;
    const int64_t *parents, *slots;
    const float *history;
    float *recorded, *out;
    long rows, input_stride, channels, width, has_silu;
};

static void convolve_row(const void *job, long row) {
    const struct convolution *c = job;
    long vectors = c->channels / LANES, slot = c->slots[row];
    memcpy(c->recorded + row * c->channels, c->inputs + row * c->input_stride, c->channels * sizeof(float));
    floats *out = (floats *)c->out + row * vectors;
    memcpy(out, c->bias, c->channels * sizeof(float));

    // A negative source counts back from the end of the history.
    long source = row;
    for (long tap = c->width - 1; tap >= 0 && (source >= 0 || slot != NO_SLOT); tap--) {
        const float *input = source >= 0 ? c->inputs + source * c->input_stride
                                         : c->history + ((slot + 1) * (c->width - 1) + source) * c->channels;
        const floats *weights = (const floats *)c->taps + tap * vectors;
        for (long i = 0; i < vectors; i++) out[i] += weights[i] * ((const floats *)input)[i];
        source = source >= 0 ? c->parents[source] : source - 1;
    }
    if (c->has_silu) for (long i = 0; i < vectors; i++) out[i] = silu(out[i]);
}

static long convolve_rows(struct team *team, const void *job) {
    parallel_for(team, ((const struct convolution *)job)->rows, convolve_row, job);
    return 1;
}

void causal_conv(const struct convolution *c, long threads) {
    run_with_team(c->rows < ROWS_WORTH_A_TEAM ? 1 : threads, convolve_rows, c);
}

// This mirrors convolution_c.py.
struct history_commit {
    float *history;
    const float *recorded;
    struct paths paths;
    long layers, slots, size, channels, max_rows;
};

static void commit_one_history(const void *job, long task) {
    const struct history_commit *c = job;
    long layer = task / c->paths.count, path = task % c->paths.count;
    long length = c->paths.lengths[path], source = c->paths.sources[path], bytes = c->channels * sizeof(float);
    const int64_t *rows = c->paths.rows + c->paths.starts[path];
    float *history = c->history + layer * c->slots * c->size * c->channels;
    // An entry that stays moves towards the start, so going up overwrites nothing that is still needed.
    for (long entry = 0; length > 0 && entry < c->size; entry++) {
        float *out = history + (c->paths.destinations[path] * c->size + entry) * c->channels;
        long step = length - c->size + entry;
        if (step >= 0) memcpy(out, c->recorded + (layer * c->max_rows + rows[step]) * c->channels, bytes);
        else if (source == NO_SLOT) memset(out, 0, bytes);
        else memcpy(out, history + ((source + 1) * c->size + step) * c->channels, bytes);
    }
}

static long commit_histories(struct team *team, const void *job) {
    const struct history_commit *c = job;
    parallel_for(team, c->layers * c->paths.count, commit_one_history, job);
    return 1;
}

void commit_history(const struct history_commit *c, long threads) { run_with_team(threads, commit_histories, c); }
