"""Splits the layers of a model among the ranks of a group, for tensor parallelism.

`plan` decides how, from a model without weights. `shard` loads one rank's part, and joins its results with the others'.
"""
