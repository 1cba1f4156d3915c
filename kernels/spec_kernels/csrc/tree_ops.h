// The part of tree_ops.c that other kernels call.
#pragma once
#include "vector.h"

// Returns the slot in the cache of a request's entry. `pages` is that request's row of the page table.
INLINE long slot_of(const int64_t *pages, long page_size, long entry) {
    return pages[entry / page_size] * page_size + entry % page_size;
}

// Writes each row's request and its slot in the KV cache, as `locate_rows` in metadata.py does.
void locate_rows(const int64_t *page_table, const int64_t *context_lens, const int64_t *query_starts, int64_t *owners,
                 int64_t *slots, long batch, long table_width, long page_size, long earlier_nodes, long rows);
