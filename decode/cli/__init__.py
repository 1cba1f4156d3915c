"""Holds the runtime's commands: `args` defines the flags, and `main` hands each command to its module.

This file imports nothing, so that --help does not load torch.
"""
