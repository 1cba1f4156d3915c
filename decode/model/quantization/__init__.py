"""Loads a quantised target. Each matrix stays quantised if a library has a GPU kernel for it, and is expanded if not.

`heads.quantization` reads the formats. Start at `loading`. `mxfp4` covers the one that transformers runs itself.
"""
