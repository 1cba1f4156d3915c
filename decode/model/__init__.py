"""Loads a transformers checkpoint, checks that it can be decoded, and runs it as the target model.

`checkpoint` describes a model without its weights, `loading` loads it, and `target` runs its forward pass, partly on
our own `layers`.
"""
