"""Implements the paged KV cache, with prefix caching.

`cache` holds the tensors, and `page_pool` tracks which pages are in use, reusable or empty.
`recurrent_store` holds the states of a hybrid model's other layers.
"""
