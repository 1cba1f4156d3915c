"""Computes a training step.

It unrolls each head over the target's hidden states, computes the loss, and updates the weights.
"""
