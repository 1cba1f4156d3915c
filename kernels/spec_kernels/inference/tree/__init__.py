"""Operates on batches of draft trees: prunes and merges them, and finds each one's accepted path.
It then commits the keys and values of those paths to the KV cache.
"""
