"""Checks and times the kernels and the engine on this device, with no network and no weights."""
