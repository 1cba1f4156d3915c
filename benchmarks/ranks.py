"""Runs a function on several CPU ranks of this machine."""

import os
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh


def run_on_ranks(size: int, function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function(mesh, *arguments)` in each of `size` new processes."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_run_rank, (size, f"file://{folder}/rendezvous", function, arguments), size)
        except torch.multiprocessing.ProcessExitedException as error:
            raise SystemExit(str(error)) from error


def _run_rank(rank: int, size: int, rendezvous: str, function: Callable[..., None], arguments: tuple) -> None:
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=size)
    try:
        function(init_device_mesh("cpu", (size,)), *arguments)
    finally:
        dist.destroy_process_group()
