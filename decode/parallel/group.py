"""Sends messages among the ranks that share one target, without making any host wait for its device.

A message is pickled without its tensors, and goes over gloo. The tensors go from device to device, in one broadcast.
"""

import pickle
from datetime import timedelta
from io import BytesIO
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from decode.core.staging import ALIGNMENT

NO_TIMEOUT = timedelta(days=3650)  # A follower waits for its next message for as long as a server is idle.

Value = TypeVar("Value")
Place = tuple[int, tuple[int, ...], torch.dtype]  # a tensor's first byte in a buffer, its shape and its dtype

_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()  # the gloo group beside each


class RankGroup:
    """Holds the ranks of a mesh. All of them must build it together."""

    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        self.device = device
        self.size = mesh.size()
        self._on_devices = mesh.get_group()
        if self._on_devices not in _groups:
            members = dist.get_process_group_ranks(self._on_devices)
            _groups[self._on_devices] = dist.new_group(members, NO_TIMEOUT, "gloo", use_local_synchronization=True)
        self._on_hosts = _groups[self._on_devices]

    def send(self, message: Any) -> None:
        """Sends a message from the first rank. Its tensors arrive on each rank's device."""
        pickler = _PicklerOfPlaces()
        pickler.dump(message)
        dist.broadcast_object_list([(pickler.file.getvalue(), pickler.num_bytes)], group=self._on_hosts, group_src=0)
        if pickler.num_bytes:
            buffer = torch.empty(pickler.num_bytes, dtype=torch.uint8, device=self.device)
            for place, tensor in pickler.tensors:
                _view(buffer, place).copy_(tensor)
            dist.broadcast(buffer, group=self._on_devices, group_src=0)

    def receive(self) -> Any:
        """Waits for the first rank's next message."""
        envelope: list[Any] = [None]
        dist.broadcast_object_list(envelope, group=self._on_hosts, group_src=0)
        pickled, num_bytes = envelope[0]
        buffer = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        if num_bytes:
            dist.broadcast(buffer, group=self._on_devices, group_src=0)
        return _UnpicklerOfPlaces(pickled, buffer).load()

    def gather(self, value: Value) -> list[Value]:
        """Gives every rank the values of all."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._on_hosts)
        return values


class _PicklerOfPlaces(pickle.Pickler):
    """Pickles each tensor as its place in a buffer."""

    def __init__(self) -> None:
        self.file = BytesIO()
        super().__init__(self.file)
        self.tensors: list[tuple[Place, Tensor]] = []
        self.num_bytes = 0

    def persistent_id(self, value: Any) -> Place | None:
        if not isinstance(value, Tensor):
            return None
        place = self.num_bytes, tuple(value.shape), value.dtype
        self.tensors.append((place, value))
        self.num_bytes += value.nbytes + -value.nbytes % ALIGNMENT
        return place


class _UnpicklerOfPlaces(pickle.Unpickler):
    def __init__(self, pickled: bytes, buffer: Tensor) -> None:
        super().__init__(BytesIO(pickled))
        self.buffer = buffer

    def persistent_load(self, place: Place) -> Tensor:
        return _view(self.buffer, place)


def _view(buffer: Tensor, place: Place) -> Tensor:
    start, shape, dtype = place
    return buffer[start:].view(dtype)[: torch.Size(shape).numel()].view(shape)
