"""Replays a step as one CUDA graph, in place of its hundreds of launches.

A graph holds addresses, and none of the Python that chose them. So a step's inputs lie in one `StaticInputBuffer`, its batch
is padded to one of a few sizes, and each Python value that it acts on is part of the graph's key.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from decode.core.staging import INPUT_BUFFER_BYTES, GraphStager
from decode.engine.step_output import StepResults
from decode.model.target import Target
from spec_common.errors import first_line, require

MAX_GRAPHS = 128  # they share their tensors' memory, but the driver keeps a record of each one's launches

StepFunction = Callable[[], StepResults]
Graph = tuple[Callable[[], None], StepResults]  # what replays it, and where that leaves the results


@dataclass(frozen=True)
class CudaGraphConfig:
    """The batch sizes that get graphs. Each graph is captured when it is first needed."""

    batch_sizes: Sequence[int] | None = None  # by default 1, 2, 3, 4, 6, 8, 12 and so on; without padding, all
    max_batch_size: int = 0  # 0 for the engine's
    enable_padding: bool = True  # whether a batch between two sizes takes the larger one's graph, or none

    def __post_init__(self) -> None:
        sizes, most = self.batch_sizes, self.max_batch_size
        require(type(most) is int and most >= 0, f"CudaGraphConfig's max_batch_size is {most!r}. Set it to 0 or more.")
        require(
            sizes is None or (isinstance(sizes, Sequence) and all(type(size) is int and size > 0 for size in sizes)),
            f"batch_sizes is {sizes!r:.80}. Give a list of whole numbers above 0.",
        )
        require(
            not sizes or most in (0, max(sizes)),
            f"CudaGraphConfig's max_batch_size is {most}, which is not the largest of its batch_sizes. Drop it.",
        )

    def sizes(self, largest_batch: int) -> list[int]:
        most = min(self.max_batch_size or largest_batch, largest_batch)
        ladder = [first << n for n in range(most.bit_length()) for first in (1, 3)]
        sizes = self.batch_sizes or ([*ladder, most] if self.enable_padding else range(1, most + 1))
        return sorted({min(size, most) for size in sizes})


class CudaCapture:
    """All that only CUDA can run. The graphs of one of these share a pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, step: StepFunction) -> Graph:
        """Runs the step's Python, and none of its kernels."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` stays on its stream if the capture fails. By default it also forbids other threads CUDA.
        with torch.cuda.stream(self.stream), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
            results = step()
        return graph.replay, results


# By type of device. Tests add an imitation for the CPU.
CAPTURES: dict[str, Callable[[torch.device], Callable[[StepFunction], Graph]]] = {"cuda": CudaCapture}


class CudaGraphRunner:
    def __init__(self, device: torch.device, config: CudaGraphConfig, max_batch_size: int) -> None:
        self.sizes = config.sizes(max_batch_size)
        self.pads = config.enable_padding
        self.input_buffer = torch.empty(INPUT_BUFFER_BYTES, dtype=torch.uint8, device=device)
        self.capture = CAPTURES[device.type](device)
        self.kept: dict[Hashable, Graph] = {}  # The least recently used comes first.
        self.replays = 0

    def stager(self) -> GraphStager:
        """Returns a stager for the inputs of one step, which `run` then takes."""
        return GraphStager(self.input_buffer)

    def rows_for(self, requests: int) -> int | None:
        """The rows of the graph that serves so many, if any does."""
        return next((size for size in self.sizes if size == requests or (self.pads and size > requests)), None)

    def run(self, step: StepFunction, stager: GraphStager, batch_key: Hashable) -> tuple[StepResults, bool]:
        """Runs the step whose inputs `stager` has sent. Returns its results, and whether it had to be captured."""
        stager.flush()
        if stager.overflowed:
            return step(), False
        key = batch_key, *stager.shapes
        if key in self.kept:
            replay, results = self.kept[key] = self.kept.pop(key)
            replay()
            self.replays += 1
            return results, False
        # The real step is the warm-up that builds the kernels. A capture runs none, so nothing is written twice.
        results = step()
        try:
            self.kept[key] = self.capture(partial(_without_waiting, step))
        except Exception as error:  # a family's own code may fail in any way
            logging.getLogger(__name__).warning(
                f"A step cannot be captured as a CUDA graph: {first_line(error).rstrip('.')}. Decoding goes on "
                "without graphs, to the same text but more slowly. LLM(cuda_graph_config=None) does not try."
            )
            self.sizes, self.kept = [], {}
        if len(self.kept) > MAX_GRAPHS:
            del self.kept[next(iter(self.kept))]
        return results, True


def supports_graphs(target: Target) -> bool:
    """A graph belongs to one device, so a target that is spread over several can have none."""
    return target.device.type in CAPTURES and {*target.kv_devices} == {target.device}


def _without_waiting(step: StepFunction) -> StepResults:
    with _NoWaiting():
        return step()


class _NoWaiting(TorchDispatchMode):
    """Ends a capture before an operation that reads a value back, as some experts and rotary embeddings do.

    CUDA would refuse it too, but torch does not then restore all of its own state.
    """

    WAITS = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.index.Tensor:  # its tag holds only for masks
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = op is torch.ops.aten.is_nonzero.default or not self.WAITS.isdisjoint(op.tags)
        if waits:
            raise RuntimeError(f"{op} waits for the device")
        return op(*args, **(kwargs or {}))
