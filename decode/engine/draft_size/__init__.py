"""Decides how many draft tokens each step verifies, which may be none, and whose they are.

`policy` sets a budget before the step, and `budget` spends it inside the step. On a CPU, `pruning` also prices each
node. `cost_model` times the target for both policies, and `default` chooses between them.
"""
