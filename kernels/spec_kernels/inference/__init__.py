"""Holds the operations of a prefill or a decode step: attention, model layers, sampling and draft trees.
None of them has a gradient.
"""
