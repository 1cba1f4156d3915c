"""Times drafters and peers against plain decoding, by Spec-Bench's method."""

from decode.eval.bench.differences import first_difference
from decode.eval.bench.runner import bench, context_needed

__all__ = ["bench", "context_needed", "first_difference"]
