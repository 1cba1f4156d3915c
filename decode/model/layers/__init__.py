"""Holds what takes the place of a transformers model's own layers. Nothing here reads a checkpoint."""
