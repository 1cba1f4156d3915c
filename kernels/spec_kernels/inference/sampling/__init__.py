"""Chooses tokens from logits: greedy and Gumbel-max sampling, and a head's top-k draft tokens.
It also applies top-k, top-p and min-p, and computes the threshold of typical acceptance.
"""
