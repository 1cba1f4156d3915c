"""Checks and times the kernels and the engine on this device, for the `selftest` command.
It uses random inputs and a random model, so it needs no network and no weights.
"""
