"""Holds the trainer's commands, and the `headstart` program, which joins them with the runtime's.

This file imports nothing, so that --help does not load torch.
"""
