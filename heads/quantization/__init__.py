"""Reads quantised checkpoints, for both a target and the MTP module that is stored with it.

`schemes` reads a checkpoint's config, and `tensors` its weights. Nothing here knows a model or a kernel.
"""
