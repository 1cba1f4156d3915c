"""Measures a server that learns from its traffic. `python -m benchmarks.online --help` says how."""
