"""Replays drafting and the target's pass as CUDA graphs, in place of their hundreds of kernel launches.

A graph holds addresses, and none of the Python that chose them. So a stage is a function of plain data, which is padded
to one of a few shapes and copied into the graph's own inputs. What differs between requests, such as sampling options,
runs outside the graphs. All graphs are captured at start. None is ever dropped alone, because torch would then free
the cuBLAS workspace that the others use.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from pydantic import SkipValidation
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from decode.core.plain_data import Data, map_tensors, signature, tensors_of
from decode.model.target import Target
from spec_common.errors import first_line, require
from spec_common.typed_config import NonNegative, Positive, config

# The target's pass is padded to one of these numbers of rows. A larger one takes far longer than its launches.
ROW_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024)

Outputs = TypeVar("Outputs")
# This takes a function, and returns one that replays it and the tensors that a replay fills.
Capture = Callable[[Callable[[], Any]], tuple[Callable[[], None], Any]]


@config(frozen=True)
class CudaGraphConfig:
    """Chooses the batch sizes that get CUDA graphs, which are all captured at start."""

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

    def __call__(self, function: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """Runs the function's Python, and none of its kernels."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` stays on its stream if the capture fails. By default it also forbids other threads CUDA.
        with torch.cuda.stream(self.stream), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
            outputs = function()
        return graph.replay, outputs


# This gives the way to capture a graph on each type of device. Tests add an imitation for the CPU.
CAPTURES: dict[str, Callable[[torch.device], Capture]] = {"cuda": CudaCapture}


@dataclass(frozen=True)
class Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Any


class GraphedStage:
    """Holds the graphs of one stage, by the signature of its inputs. Inputs that have no graph run without one."""

    def __init__(self, name: str, sizes: Sequence[int], enable_padding: bool) -> None:
        self.name = name
        self.sizes = sizes  # in ascending order
        self.enable_padding = enable_padding
        self.captured: dict[Hashable, Graph] = {}
        self.replays = 0
        self.capture: Capture | None = None  # It is set only during the warm-up.

    def size_for(self, count: int) -> int | None:
        """Returns the size of the graph that serves this many rows or requests, or None if no graph does."""
        return next((size for size in self.sizes if size == count or (self.enable_padding and size > count)), None)

    def run(self, function: Callable[[Data], Outputs], inputs: Data) -> Outputs:
        graph = self.captured.get(signature(inputs))
        if graph is None:
            outputs = function(inputs)  # Before a capture, this builds the kernels.
            if self.capture and self.sizes:
                self._capture(self.capture, function, inputs)
            return outputs
        for static, tensor in zip(graph.inputs, tensors_of(inputs), strict=True):
            static.copy_(tensor)
        graph.replay()
        self.replays += 1
        return map_tensors(Tensor.clone, graph.outputs)  # The graphs share memory, so another may overwrite these.

    def _capture(self, capture: Capture, function: Callable[[Data], Outputs], inputs: Data) -> None:
        static_inputs = map_tensors(Tensor.clone, inputs)

        def without_host_sync() -> Outputs:
            with _ForbidHostSync():
                return function(static_inputs)

        try:
            self.captured[signature(inputs)] = Graph(tensors_of(static_inputs), *capture(without_host_sync))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A family's own code may fail in any way.
            logging.getLogger(__name__).warning(
                f"The {self.name} cannot be captured as a CUDA graph: {first_line(error).rstrip('.')}. It runs without "
                "graphs, with the same output but more slowly. To skip the attempt, set cuda_graph_config=None "
                "(--no-cuda-graphs)."
            )
            self.sizes = []


class CudaGraphs:
    """Holds an engine's graphs: the target's by rows of the pass, and the drafter's by batch size and tree."""

    def __init__(
        self, device: torch.device, config: CudaGraphConfig, max_batch_size: int, max_rows: int, can_draft: bool
    ) -> None:
        """`max_rows` is the most that the target's graphs have to cover, and `can_draft` is `Drafter.capturable`."""
        self._device = device
        self._capture = CAPTURES[device.type](device)
        self._batch_sizes = config.sizes(max_batch_size)
        self.max_batch_size = self._batch_sizes[-1]
        num_buckets = bisect_left(ROW_BUCKETS, max_rows) + 1 if max_rows else 0
        self.target = GraphedStage("target's pass", ROW_BUCKETS[:num_buckets], enable_padding=True)
        self.drafter = GraphedStage("draft", self._batch_sizes if can_draft else [], config.enable_padding)

    @property
    def captured(self) -> dict[Hashable, Graph]:
        return self.target.captured | self.drafter.captured

    @property
    def replays(self) -> int:
        return self.target.replays + self.drafter.replays

    def target_rows_for(self, num_rows: int, batch_size: int) -> int | None:
        """Returns the rows of the graph that serves a pass, or None if no graph does."""
        if self.drafter.enable_padding:
            is_covered = batch_size <= self.max_batch_size
        else:
            is_covered = batch_size in self._batch_sizes
        return self.target.size_for(num_rows) if is_covered else None

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Inside this block, a stage that has no graph for its inputs captures one."""
        self.target.capture = self.drafter.capture = self._capture
        try:
            yield
        finally:
            self.target.capture = self.drafter.capture = None

    def drop_all(self) -> None:
        """Frees the graphs and their memory. A stage that could not be captured is not tried again."""
        self.target.captured = {}
        self.drafter.captured = {}
        self._capture = CAPTURES[self._device.type](self._device)


def supports_graphs(target: Target) -> bool:
    """Tells whether CUDA graphs can be used. A graph belongs to one device, so the target must be on only one."""
    devices = {*target.kv_devices, *(mixer.device for mixer in target.recurrent.mixers)}
    return target.device.type in CAPTURES and devices == {target.device}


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
