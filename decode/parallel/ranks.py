"""Gives the first rank a sharded target. It starts the other ranks on this machine, or joins those of torchrun."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache, partial
from threading import Thread, current_thread, main_thread
from typing import NoReturn
from weakref import finalize

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from decode.core import hardware
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.target import Target
from decode.parallel.group import RankGroup
from decode.parallel.leader import follow, leading
from decode.parallel.lifeline import SHUT_DOWN, THREAD_NAME, Lifeline, RankFailure
from decode.parallel.local_processes import LocalProcesses, loopback_only
from spec_common.console import log, print_exit_message
from spec_common.errors import InputError, first_line, require

# Ranks may load at very different speeds. It is the lifeline, and not this limit, that notices a dead one.
COLLECTIVE_TIMEOUT = timedelta(hours=1)
# A node that loses its power or its network closes no connection. This is long, since a node may also be swapping.
SILENCE_TIMEOUT = timedelta(minutes=2)
RANK_LOST = (
    "A rank was killed, or its node has stopped answering. SIGKILL most often means that a machine ran out of memory. "
    "Read torchrun's output on each node."
)

# This takes the keyword arguments `devices`, `tensor_parallel` and `revision`. It is pickled for the other ranks.
OpenCheckpoint = Callable[..., ModelCheckpoint]


def check_size(size: int, option: str, num_pipeline_stages: int, pipeline_option: str) -> None:
    """Refuses a number of ranks that cannot run here. The two options name the settings in errors."""
    require(isinstance(size, int) and size > 0, f"{option} is {size!r}. Set it to a whole number above 0.")
    if size == 1:
        return
    require(
        num_pipeline_stages == 1,
        f"{option} and {pipeline_option} cannot be combined. Remove {pipeline_option}: {option} is the faster.",
    )
    if dist.is_torchelastic_launched():
        world_size = int(os.environ["WORLD_SIZE"])
        require(world_size == size, f"{option} is {size}, and torchrun has started {world_size}. Make them equal.")
    num_local_ranks = ranks_on_this_node(size)
    num_gpus = torch.cuda.device_count()
    require(
        hardware.default_device().type != "cuda" or num_local_ranks <= num_gpus,
        f"{option} needs a GPU for each of {num_local_ranks} ranks on this machine, which shows {num_gpus}. "
        "Lower it, check CUDA_VISIBLE_DEVICES, or start the ranks on several nodes with torchrun.",
    )


def ranks_on_this_node(size: int) -> int:
    """Returns how many of a target's `size` ranks run here. Only torchrun puts some on other nodes."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if size > 1 and dist.is_torchelastic_launched() else size


def follow_unless_first(size: int) -> None:
    """Under torchrun, this returns only on rank 0. The other ranks follow that one, and exit when it does."""
    if size > 1 and dist.is_torchelastic_launched() and int(os.environ["RANK"]) > 0:
        log.quiet = True
        Ranks(_init_under_torchrun(), SILENCE_TIMEOUT, _exit_under_torchrun).follow_to_the_end()


@contextmanager
def sharded_target(open_checkpoint: OpenCheckpoint, size: int) -> Iterator[Target]:
    """Loads a target on `size` ranks, of which this process is the first. Engines can run it inside the block."""
    with ExitStack() as stack:
        ranks = _torchrun_ranks() if dist.is_torchelastic_launched() else stack.enter_context(local_ranks(size))
        yield stack.enter_context(ranks.leading(open_checkpoint))


def close_with(owner: object, stack: ExitStack) -> Callable[[], None]:
    """Closes a stack that holds a `sharded_target` when `owner` is freed, at exit, or when the result is called."""
    process_id = os.getpid()

    def close() -> None:
        if os.getpid() != process_id:  # The ranks are the parent's.
            return
        if current_thread().name == THREAD_NAME:  # The garbage collector ran here, and closing waits for this thread.
            Thread(target=stack.close).start()
        else:
            stack.close()

    return finalize(owner, close)


class Ranks:
    """Holds one rank's connections to all the others in torch's default process group."""

    def __init__(
        self,
        device: torch.device,
        silence_timeout: timedelta,
        on_end: Callable[[str], None],
        describe_loss: Callable[[], str] = lambda: RANK_LOST,
    ) -> None:
        """All ranks must build it together. The arguments after `device` are those of its `Lifeline`."""
        assert dist.group.WORLD
        self.device = device
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
        self.group = RankGroup(self.mesh, device)
        self.lifeline = Lifeline(silence_timeout, describe_loss, on_end)
        self._is_in_use = False

    @contextmanager
    def leading(self, open_checkpoint: OpenCheckpoint) -> Iterator[Target]:
        """Has every rank load its shard of a target. Only the first rank calls this."""
        _require_unused(lambda: self._is_in_use)
        source = self._open(open_checkpoint)  # What this refuses does not end the other ranks.
        if source.pinned_commit:  # A branch may move, and another node's cache may be out of date.
            open_checkpoint = partial(open_checkpoint, revision=source.pinned_commit)
        try:
            self.group.send(open_checkpoint)
            target = load_target(source)
        except BaseException as error:
            reason = self.lifeline.end_with_error(error)
            if isinstance(error, Exception):
                raise RankFailure(reason) from error
            raise
        self._is_in_use = True
        try:
            with leading(target, self.lifeline):
                yield target
        finally:
            self._is_in_use = False

    def follow_to_the_end(self) -> NoReturn:
        """Loads and follows each target that the first rank names, in turn. `on_end` must exit the process."""
        if current_thread() is main_thread():
            # A signal to the whole job must let the first rank finish its replies. This one ends with it.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
        try:
            while True:
                follow(load_target(self._open(self.group.receive())))
                gc.collect()
                torch.cuda.empty_cache()
        except BaseException as error:
            print_exit_message(f"error: {self.lifeline.end_with_error(error)}")  # The first rank has not answered.
            os._exit(1)

    def _open(self, open_checkpoint: OpenCheckpoint) -> ModelCheckpoint:
        return open_checkpoint(devices=[self.device], tensor_parallel=self.mesh)


@contextmanager
def local_ranks(size: int) -> Iterator[Ranks]:
    """Starts the other ranks on this machine, and ends them after the block. On a CPU, all share its threads."""
    _require_unused(dist.is_initialized)
    device = local_device(hardware.default_device().type, 0)
    with ExitStack() as stack:
        num_threads = max(1, torch.get_num_threads() // size)
        if device.type == "cpu":
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(num_threads)
        processes = stack.enter_context(LocalProcesses())
        processes.start(size, device.type, num_threads)

        def on_end(reason: str) -> None:
            processes.end()
            _abort_collectives(device)

        with loopback_only():
            init_process_group(device, processes.store, 0, size)
            stack.callback(dist.destroy_process_group)
            ranks = Ranks(device, SILENCE_TIMEOUT, on_end, processes.describe_loss)
        stack.callback(ranks.lifeline.end)
        yield ranks


@cache
def _torchrun_ranks() -> Ranks:
    """These ranks last as long as this process, and so serve one target after another."""
    device = _init_under_torchrun()
    ranks = Ranks(device, SILENCE_TIMEOUT, lambda reason: _abort_collectives(device))
    atexit.register(ranks.lifeline.end)
    return ranks


def init_process_group(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        timeout=COLLECTIVE_TIMEOUT,
        world_size=size,
        rank=rank,
        store=store,
        device_id=device if on_gpu else None,  # NCCL then connects at once, and not in the first collective.
    )


def _init_under_torchrun() -> torch.device:
    """Joins the other ranks, and returns this one's device."""
    require(
        not dist.is_initialized(),
        "This process has initialised torch.distributed, and tensor parallelism needs to do that itself. Remove the "
        "call to init_process_group.",
    )
    device = local_device(hardware.default_device().type, int(os.environ["LOCAL_RANK"]))
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(f"headstart/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        init_process_group(device, store, rank, size)
    except RuntimeError as error:
        raise InputError(
            f"The ranks could not all connect: {first_line(error).rstrip('.')}. Read the output of the other nodes, "
            "and check that they reach each other. GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the network."
        ) from error
    return device


def local_device(device_type: str, local_rank: int) -> torch.device:
    return torch.device("cuda", local_rank) if device_type == "cuda" else torch.device(device_type)


def _require_unused(is_in_use: Callable[[], bool]) -> None:
    if is_in_use():
        gc.collect()  # An LLM that has been dropped shuts its ranks down.
    require(
        not is_in_use(),
        "Tensor parallelism needs torch.distributed's default process group, which this process is using. If another "
        "LLM has it, call its shutdown() first. Otherwise make this LLM in a process of its own.",
    )


def _abort_collectives(device: torch.device) -> None:
    """Frees a GPU that waits for a rank that has ended. gloo needs no help, since it sees the connection close."""
    if device.type == "cuda" and dist.group.WORLD:
        dist.group.WORLD.abort()


def _exit_under_torchrun(reason: str) -> NoReturn:
    has_failed = reason != SHUT_DOWN
    if has_failed and os.environ["LOCAL_RANK"] == "0":  # So each node's log has the reason once.
        print_exit_message(f"error: {reason}")
    sys.stdout.flush()
    os._exit(int(has_failed))  # The main thread may be in a collective, which no exception reaches.
