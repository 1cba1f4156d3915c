"""Benchmarks drafters and peers (transformers, or an OpenAI-compatible server) against plain decoding.
It follows Spec-Bench's method, and reports as tables, a plot or a W&B run."""

from decode.eval.bench.differences import first_difference
from decode.eval.bench.runner import bench, context_needed

__all__ = ["bench", "context_needed", "first_difference"]
