"""Implements `fit --dry-run`, which loads no weights and writes nothing.

It makes the checks that `fit` makes, and estimates the run's memory, disk and FLOPs.
"""
