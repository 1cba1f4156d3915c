"""Implements the paged KV cache, with prefix caching.

`cache` holds the tensors, and `page_pool` tracks which pages are in use, reusable or empty.
"""
