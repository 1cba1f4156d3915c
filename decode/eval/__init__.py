"""Measures decoding: the benchmark, the doctor, tree tuning, the self-test, and replay of recorded generations.
The commands and the trainer's validation use it. The engine and the server do not."""
