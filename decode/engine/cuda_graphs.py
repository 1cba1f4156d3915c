"""Replays a decode step as one CUDA graph, in place of its hundreds of kernel launches.

A graph holds addresses, and none of the Python that chose them. So a step's inputs lie in one static buffer, its batch
is padded to one of a few sizes, and each Python value that it acts on is part of the graph's key.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import SkipValidation
from torch.utils._python_dispatch import TorchDispatchMode

from decode.core.staging import INPUT_BUFFER_BYTES, GraphStager
from decode.engine.step_output import StepResults
from decode.model.target import Target
from spec_common.errors import first_line, require
from spec_common.typed_config import NonNegative, Positive, config

MAX_GRAPHS = 128  # Graphs share their tensors' memory, but the driver keeps a record of each one's launches.

StepFunction = Callable[[], StepResults]
Graph = tuple[Callable[[], None], StepResults]  # the function that replays it, and the tensors that it fills


@config(frozen=True)
class CudaGraphConfig:
    """Chooses the batch sizes that get CUDA graphs. Each graph is captured when it is first needed."""

    batch_sizes: Sequence[Positive[int]] | None = None  # by default 1, 2, 3, 4, 6, 8, 12 and so on; unpadded, all
    max_batch_size: NonNegative[int] = 0  # 0 for the engine's
    # This says whether a batch between two sizes is padded to the larger one, or runs without a graph.
    enable_padding: SkipValidation[bool] = True

    def __post_init__(self) -> None:
        require(
            not self.batch_sizes or self.max_batch_size in (0, max(self.batch_sizes)),
            f"CudaGraphConfig's max_batch_size is {self.max_batch_size}, which is not the largest of its batch_sizes. "
            "Remove it.",
        )

    def sizes(self, largest_batch: int) -> list[int]:
        """Returns the batch sizes that get graphs, in ascending order, for an engine with this max batch size."""
        max_size = min(self.max_batch_size or largest_batch, largest_batch)
        if self.batch_sizes:
            sizes = list(self.batch_sizes)
        elif self.enable_padding:
            sizes = [factor * 2**exponent for exponent in range(max_size.bit_length()) for factor in (1, 3)]
            sizes.append(max_size)
        else:
            sizes = list(range(1, max_size + 1))
        return sorted({min(size, max_size) for size in sizes})


class CudaCapture:
    """Captures CUDA graphs that share one memory pool. No other class here needs CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)

    def __call__(self, step: StepFunction) -> Graph:
        """Runs the step's Python, and none of its kernels."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` stays on its stream if the capture fails. By default it also forbids other threads CUDA.
        with torch.cuda.stream(self.stream), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
            results = step()
        return graph.replay, results


# This gives the way to capture a graph on each type of device. Tests add an imitation for the CPU.
CAPTURES: dict[str, Callable[[torch.device], Callable[[StepFunction], Graph]]] = {"cuda": CudaCapture}


class CudaGraphRunner:
    """Captures a graph for each kind of step when it first occurs, and replays it afterwards."""

    def __init__(self, device: torch.device, config: CudaGraphConfig, max_batch_size: int) -> None:
        self.sizes = config.sizes(max_batch_size)
        self.enable_padding = config.enable_padding
        self.input_buffer = torch.empty(INPUT_BUFFER_BYTES, dtype=torch.uint8, device=device)
        self.capture = CAPTURES[device.type](device)
        self.captured: dict[Hashable, Graph] = {}  # The least recently used comes first.
        self.replays = 0

    def stager(self) -> GraphStager:
        """Returns a stager for the inputs of one step, which `run` then takes."""
        return GraphStager(self.input_buffer)

    def rows_for(self, requests: int) -> int | None:
        """Returns the batch size of the graph that serves this many requests, or None if no graph does."""
        for size in self.sizes:
            if size == requests or (self.enable_padding and size > requests):
                return size
        return None

    def run(self, step: StepFunction, stager: GraphStager, batch_key: Hashable) -> tuple[StepResults, bool]:
        """Runs the step whose inputs `stager` has sent. Returns its results, and whether it had to be captured."""
        stager.flush()
        if stager.overflowed:
            return step(), False
        key = batch_key, *stager.shapes
        if key in self.captured:
            replay, results = self.captured.pop(key)
            self.captured[key] = replay, results  # It is now the most recently used.
            replay()
            self.replays += 1
            return results, False
        # The real step is the warm-up that builds the kernels. A capture runs none, so nothing is written twice.
        results = step()
        try:
            self.captured[key] = self.capture(partial(_without_host_sync, step))
        except Exception as error:  # A family's own code may fail in any way.
            logging.getLogger(__name__).warning(
                f"A step cannot be captured as a CUDA graph: {first_line(error).rstrip('.')}. Decoding goes on "
                "without graphs, with the same output but more slowly. Set cuda_graph_config=None to skip the attempt."
            )
            self.sizes = []
            self.captured = {}
        if len(self.captured) > MAX_GRAPHS:
            del self.captured[next(iter(self.captured))]
        return results, True


def supports_graphs(target: Target) -> bool:
    """Tells whether CUDA graphs can be used. A graph belongs to one device, so the target must be on only one."""
    return target.device.type in CAPTURES and {*target.kv_devices} == {target.device}


def _without_host_sync(step: StepFunction) -> StepResults:
    with _ForbidHostSync():
        return step()


class _ForbidHostSync(TorchDispatchMode):
    """Ends a capture before an operation that reads a value back, as some experts and rotary embeddings do.

    CUDA would refuse it too, but torch does not then restore all of its own state.
    """

    SYNC_TAGS = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.index.Tensor:  # Its tag applies only to boolean masks.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = op is torch.ops.aten.is_nonzero.default or not self.SYNC_TAGS.isdisjoint(op.tags)
        if waits:
            raise RuntimeError(f"{op} waits for the device")
        return op(*args, **(kwargs or {}))
