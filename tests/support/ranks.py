"""Holds what tests run on the other ranks of a sharded target, which import it by name."""

import gc

import torch

from decode.core.packing import Packing
from decode.engine import cuda_graphs
from decode.engine.runner.tensor_parallel import FollowingRunner
from decode.kv_cache import cache
from spec_kernels import cpu_build, dispatch
from tests.support.tape import Tape

_EMPTY_CACHE = torch.cuda.empty_cache
_LIBRARY = cpu_build.library
_READABLE_DEVICES = dispatch.READABLE_DEVICES


def imitate_a_gpu(target, group):
    """Does what the fixture `graph_device` does."""
    cpu_build.library = lambda: None
    dispatch.READABLE_DEVICES = set()
    cuda_graphs.CAPTURES["cpu"] = lambda device: Tape.capture
    Packing.on_host.cache_clear()


def be_a_cpu(target, group):
    cpu_build.library = _LIBRARY
    dispatch.READABLE_DEVICES = _READABLE_DEVICES
    cuda_graphs.CAPTURES.pop("cpu")


def weight_bytes(target, group):
    return group.gather(target.weight_bytes)


def describe(runner: FollowingRunner):
    """Returns a follower's pages, and its graphs' replays."""
    return runner.cache.pool.capacity, runner.graphs.target.replays if runner.graphs else 0


def cache_dtype(runner: FollowingRunner):
    return runner.store.runs[0][0].dtype


def note_pages_at_release(runner: FollowingRunner):
    """The first call begins to note a follower's pages whenever torch's cache is emptied. The second returns them."""
    if torch.cuda.empty_cache is _EMPTY_CACHE:
        runner.pages_at_release = []
        torch.cuda.empty_cache = lambda: runner.pages_at_release.append(runner.cache.pool.capacity)
    else:
        torch.cuda.empty_cache = _EMPTY_CACHE
    return runner.pages_at_release


def count_runners(target, group):
    return group.gather(sum(type(value) is FollowingRunner for value in gc.get_objects()))


def leave_room_for_a_few_pages(target, group):
    """Only the last rank is short of memory, and only for its next engine."""
    if torch.distributed.get_rank() == group.size - 1:
        free_bytes = cache.free_bytes

        def once(device):
            cache.free_bytes = free_bytes
            return 2**20

        cache.free_bytes = once


def run_out_of_memory_in_the_next_pass(target, group):
    if torch.distributed.get_rank() == group.size - 1:

        def score(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        target.score = score
