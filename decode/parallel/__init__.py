"""Connects the ranks of a target that is sharded by tensor parallelism. It knows no engine and no drafter.

The first rank leads: `leader` lets it make calls on the others, in the messages of `group`. `ranks` starts the
processes, or joins those of torchrun, and `lifeline` ends them all when one fails.
"""
