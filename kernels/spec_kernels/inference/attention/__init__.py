"""Computes attention for a tree of new tokens over the paged KV cache.
`AttentionMetadata` says where those tokens are stored, and which entries each one attends to.
"""
