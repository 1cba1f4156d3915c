"""Lets one process stand for the first of several ranks, to measure a shard on tensors without storage."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore  # Importing it registers the backend.


@contextmanager
def fake_mesh(size: int) -> Iterator[DeviceMesh]:
    """Yields a mesh whose collectives do nothing. The process must have no process group of its own."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield DeviceMesh("cpu", list(range(size)))
    finally:
        dist.destroy_process_group()
