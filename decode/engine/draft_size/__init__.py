"""Decides how many draft tokens each decode step verifies, which may be none.

`policy` chooses a size before the step, `pruning` cuts the draft inside it, and `cost_model` times the target for both.
"""
