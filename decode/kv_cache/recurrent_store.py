"""Holds the states of a hybrid model's recurrent layers, which do not grow with the text and so have no pages.

A forward pass reads the committed states and records each row's inputs. A commit replays the accepted rows.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from spec_kernels import huge_pages
from spec_kernels.inference.recurrent.convolution import commit_history
from spec_kernels.inference.recurrent.metadata import AcceptedPaths, RecurrentMetadata
from spec_kernels.inference.recurrent.scan import NUM_GATES, ScanRecord, commit_states


@dataclass(frozen=True)
class RecurrentShape:
    """Describes one recurrent layer. A layer that is only a convolution has no heads."""

    channels: int
    history: int  # how many earlier tokens the convolution reads
    heads: int = 0
    key_heads: int = 0
    key_width: int = 0
    value_width: int = 0


@dataclass(frozen=True)
class RecurrentLayout:
    """Describes all the recurrent layers of a model."""

    shape: RecurrentShape
    devices: Sequence[torch.device]  # of each layer
    dtype: torch.dtype  # the model's

    @property
    def state_dtype(self) -> torch.dtype:
        """A state sums over the whole text, which half precision cannot do."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def input_dtype(self) -> torch.dtype:
        """The C kernels read only float32."""
        return self.state_dtype if self.devices[0].type == "cpu" else self.dtype

    @property
    def bytes_per_slot(self) -> int:
        shape = self.shape
        state_bytes = shape.heads * shape.key_width * shape.value_width * self.state_dtype.itemsize
        return len(self.devices) * (state_bytes + shape.history * shape.channels * self.input_dtype.itemsize)


class LayerTensors(NamedTuple):
    """Holds what one layer's kernels take, or with a first dimension of layers, what a commit takes."""

    history: Tensor  # [slots, history, channels]
    states: Tensor  # [slots, H, K, V]
    conv_record: Tensor  # [rows, channels]
    scan_record: ScanRecord


class RecurrentStore:
    """Has one state for each slot. A request's slot is its row, and the prefix cache has the slots after the rows."""

    def __init__(self, layout: RecurrentLayout, num_slots: int) -> None:
        self.layout = layout
        self.max_rows = 0
        self.keeps_record = True
        shape = layout.shape
        self._committed = []  # for each device's run of layers
        for device, layers in groupby(layout.devices):
            size = len(list(layers)), num_slots
            history = _allocate((*size, shape.history, shape.channels), layout.input_dtype, device)
            states = _allocate((*size, shape.heads, shape.key_width, shape.value_width), layout.state_dtype, device)
            self._committed.append((history, states))
        self._allocate_records()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for *tensors, scan_record in self.runs for tensor in (*tensors, *scan_record))

    def reserve(self, num_rows: int) -> None:
        """Makes room to record a pass of this many rows. If that moves the record, a CUDA graph keeps the old one."""
        if num_rows > self.max_rows:
            self.max_rows = num_rows
            self._allocate_records()

    def read_only(self) -> "RecurrentStore":
        """Returns a view for passes that are never committed. They may have any number of rows."""
        view = copy(self)
        view.keeps_record = False
        view.max_rows = 0
        view._allocate_records()
        return view

    def commit(self, paths: AcceptedPaths) -> None:
        """Advances the states along paths of the latest pass."""
        assert self.keeps_record
        for history, states, conv_record, scan_record in self.runs:
            placed = paths.to(history.device)
            commit_history(history, conv_record, placed)
            if self.layout.shape.heads:
                commit_states(states, scan_record, placed)

    def copy_slot(self, source: int, destination: int) -> None:
        for run in self._committed:
            for tensor in run:
                tensor[:, destination] = tensor[:, source]

    def _allocate_records(self) -> None:
        self.runs = [
            LayerTensors(history, states, *_new_record(self.layout, (len(history), self.max_rows), history.device))
            for history, states in self._committed
        ]
        self.layers = [
            LayerTensors(history, states, conv_record, ScanRecord(*scan_record))
            for *tensors, scan_records in self.runs
            for history, states, conv_record, *scan_record in zip(*tensors, *scan_records, strict=True)
        ]


class RecurrentPass:
    """Gives each recurrent layer of one forward pass its tensors, and the links between the pass's rows."""

    def __init__(self, store: RecurrentStore, metadata: RecurrentMetadata) -> None:
        self.store = store
        self.metadata = metadata

    def for_layer(self, index: int) -> tuple[RecurrentMetadata, LayerTensors]:
        """`index` counts only the recurrent layers."""
        tensors = self.store.layers[index]
        device = tensors.history.device
        if device != self.metadata.parents.device:
            self.metadata = self.metadata.to(device)
        if not self.store.keeps_record:  # The kernels still work in a record, which is freed after the layer.
            record = _new_record(self.store.layout, self.metadata.parents.shape, device)
            tensors = LayerTensors(tensors.history, tensors.states, *record)
        return self.metadata, tensors


def _new_record(layout: RecurrentLayout, rows: Sequence[int], device: torch.device) -> tuple[Tensor, ScanRecord]:
    shape = layout.shape
    inputs, keys, values = (
        torch.empty(*rows, width, dtype=layout.input_dtype, device=device)
        for width in (shape.channels, shape.key_heads * shape.key_width, shape.heads * shape.value_width)
    )
    gates = torch.empty(*rows, shape.heads, NUM_GATES, dtype=layout.state_dtype, device=device)
    return inputs, ScanRecord(keys, values, gates)


def _allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, a slot takes memory only once it is written."""
    if device == torch.device("cpu") and all(shape):
        return huge_pages.zeros(shape, dtype)
    return torch.zeros(*shape, dtype=dtype, device=device)
