"""Loads a transformers checkpoint, checks that it can be decoded, and runs it as the target model.

`checkpoint` describes a model without its weights, `loader` loads it, and `target` runs its forward pass.
"""
