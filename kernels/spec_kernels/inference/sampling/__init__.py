"""Chooses tokens from logits: greedy and Gumbel-max sampling, and a head's top-k draft tokens.
It also computes the threshold of typical acceptance.
"""
