"""Turns logits into tokens, at every node of a draft tree at once.

`logits_processors` applies biases and penalties, and `sampler` applies temperature, top-k, top-p and min-p.
"""
