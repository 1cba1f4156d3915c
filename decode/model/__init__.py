"""Loads a transformers checkpoint, checks that it can be decoded, and runs it as the target model.

`description` reads a model's config and tokenizer, and `checkpoint` adds its dtype and devices. `loading` makes a
`target` of that, which runs the forward pass, partly on our own `layers`.
"""
