"""Drafters that run a language model.
That is either a smaller model with the target's tokenizer, or the target itself with some layers skipped.
"""
