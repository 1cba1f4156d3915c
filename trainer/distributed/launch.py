"""Finds or starts a run's ranks, with torchrun, SLURM, or else Lightning's launcher, which repeats the command."""

import logging
import math
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from subprocess import Popen
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from decode.core import hardware
from decode.parallel.local_processes import loopback_only
from spec_common.console import log
from spec_common.errors import InputError, first_line, is_installed, require
from trainer.config.schema import Recipe
from trainer.distributed.children import Children
from trainer.distributed.collectives import Ranks
from trainer.distributed.watchdog import Watchdog
from trainer.distributed.zero_config import zero_config

LOOPBACK_ADDRESS = "127.0.0.1"
RENDEZVOUS_TIMEOUT = timedelta(minutes=15)
# A group's first collective waits for its slowest rank to load the target, and perhaps to download it.
GROUP_TIMEOUT = timedelta(hours=1)


class Cluster:
    """Works out this process's rank and devices, the world size and the ZeRO configuration. It starts nothing yet."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.device_type = hardware.default_device().type
        gpus = torch.cuda.device_count() if self.device_type == "cuda" else 0
        gpus_per_rank = recipe.target.gpus
        self.group_size = recipe.target.tensor_parallel
        default_ranks = ranks_for(recipe, gpus)
        self.environment, self.per_node, self.count = _find_launcher(recipe.parallel.ranks, default_ranks)
        self.starts_own_ranks = isinstance(self.environment, LightningEnvironment)  # They are all on this machine.
        check_groups(recipe, self.count)
        gpus_needed = self.per_node * gpus_per_rank
        require(
            gpus_needed <= gpus or (self.device_type == "cpu" and gpus_per_rank == 1),
            f"{self.per_node} ranks on this node with target.gpus {gpus_per_rank} need {gpus_needed} GPUs, and "
            f"{gpus} are visible. Lower parallel.ranks or target.gpus; under SLURM, let each task see all GPUs.",
        )
        self.local_rank = self.environment.local_rank()
        self.rank = self.environment.node_rank() * self.per_node + self.local_rank
        # DeepSpeed puts a rank's head on the GPU with its local rank's index, so extra GPUs come after all of those.
        indices = range(self.local_rank, gpus_needed, self.per_node)
        self.devices = [torch.device("cuda", index) for index in indices] if gpus else [torch.device("cpu")]
        self.zero = zero_config(recipe, self.count)
        require(
            self.zero is None or is_installed("deepspeed"),
            "Several ranks, and the keys under parallel, need DeepSpeed. Run `pip install deepspeed`, "
            "or set --parallel.ranks 1 and remove the other keys under parallel.",
        )

    @contextmanager
    def running(self, zero_leaf_class: type[nn.Module]) -> Iterator[tuple[L.Trainer, Ranks]]:
        """Starts the ranks, unless a launcher already has. Inside the context, an error on one rank ends them all.

        ZeRO-3 gathers all the weights of a `zero_leaf_class` module at once.
        """
        trainer = self._trainer(zero_leaf_class)
        if self.zero is None:
            yield trainer, Ranks(device=self.devices[0])
            return
        # This lasts for the whole run, since NCCL connects at its first collective and DeepSpeed makes further groups.
        network = loopback_only() if self.starts_own_ranks else nullcontext()
        with network, Children(_launch(trainer.strategy.launcher)).watching():
            ranks = self._rendezvous()
            with Watchdog(ranks, prints_errors=self.local_rank == 0).watching():
                yield trainer, ranks
        dist.destroy_process_group()

    def _trainer(self, zero_leaf_class: type[nn.Module]) -> L.Trainer:
        # Lightning's banners, and its use of a class that torch has deprecated, are nothing that a user can act on.
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        for pattern in (".*LeafSpec", ".*`srun` command is available"):
            warnings.filterwarnings("ignore", pattern)
        options: dict = {"plugins": [self.environment]}
        if self.zero is not None:
            from trainer.distributed.zero_strategy import zero_strategy  # one device needs no DeepSpeed

            options = {"strategy": zero_strategy(self.zero, self.environment, self.device_type, zero_leaf_class)}
        return L.Trainer(
            accelerator=self.device_type,
            devices=self.per_node,
            num_nodes=self.count // self.per_node,
            max_epochs=1,  # the planned steps cover all of the recipe's epochs
            accumulate_grad_batches=math.ceil(self.recipe.train.accumulate / self.count),
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )

    def _rendezvous(self) -> Ranks:
        """Connects the ranks and initialises the process group."""
        address = LOOPBACK_ADDRESS if self.starts_own_ranks else self.environment.main_address
        port = self.environment.main_port
        device = self.devices[0]
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        log.print(f"Starting {self.count} ranks at {address}:{port}, {self.per_node} on each node")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            store = self._open_store(address, port)
        except (dist.DistError, OSError) as error:
            raise InputError(
                f"The {self.count} ranks could not all connect at {address}:{port}: {first_line(error).rstrip('.')}. "
                "Check that the port is free and every node reaches it; under SLURM, start fit with srun."
            ) from error
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(f"headstart/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.count, timeout=RENDEZVOUS_TIMEOUT)
        mesh = None
        if self.group_size > 1:
            group, _ = dist.new_subgroups(self.group_size, timeout=GROUP_TIMEOUT)
            mesh = DeviceMesh.from_group(group, device.type)
        return Ranks(self.rank, self.count, device, store, mesh)

    def _open_store(self, address: str, port: int) -> dist.Store:
        if not self.starts_own_ranks:
            store, *_ = next(dist.rendezvous("env://", self.rank, self.count, timeout=RENDEZVOUS_TIMEOUT))
            return store
        # Unless it is given a socket, the store listens on every interface, whatever its address.
        is_host = self.rank == 0
        listener = socket.create_server((address, port)).detach() if is_host else None
        return dist.TCPStore(address, port, self.count, is_host, RENDEZVOUS_TIMEOUT, master_listen_fd=listener)


def check_groups(recipe: Recipe, ranks: int) -> None:
    group_size = recipe.target.tensor_parallel
    require(
        ranks % group_size == 0,
        f"target.tensor_parallel is {group_size}, and the run has {ranks} {'ranks' if ranks > 1 else 'rank'}. Start a "
        f"multiple of {group_size}, with parallel.ranks on one node or with torchrun or srun on several, or lower "
        "target.tensor_parallel.",
    )


def ranks_for(recipe: Recipe, gpus: int) -> int:
    """Returns the default number of ranks on a node with this many GPUs: whole groups, or one group on a CPU."""
    group_size = recipe.target.tensor_parallel
    if gpus == 0:
        return group_size
    available = max(1, gpus // recipe.target.gpus)
    return available // group_size * group_size or available


def _launch(launcher: Any) -> list[Popen]:
    """Has Lightning start the other ranks, unless torchrun or srun has, and returns the processes that it started."""
    launcher.launch(lambda: None)
    processes = list(launcher.procs)
    # Lightning's observer holds this list, and would answer a rank's death by killing every rank silently.
    launcher.procs.clear()
    launcher.procs = processes
    return processes


def _find_launcher(wanted: int | None, default: int) -> tuple[ClusterEnvironment, int, int]:
    """Returns the launcher's environment, the number of ranks on each node, and the world size."""
    environment: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        count = environment.world_size()
    elif _started_by_srun():
        per_node, count = _adopt_slurm_step()
        environment = SLURMEnvironment(auto_requeue=False)
    else:  # named, or Lightning would look for MPI wherever mpi4py is installed
        environment = LightningEnvironment()
        per_node = wanted or default
        count = int(os.environ.get("WORLD_SIZE", per_node))
        require(
            count == per_node,
            f"WORLD_SIZE is {count}, but fit would start {per_node} ranks on this node. "
            "Start several nodes with torchrun or srun; on one, unset WORLD_SIZE and set parallel.ranks.",
        )
    require(
        wanted in (None, per_node),
        f"parallel.ranks is {wanted}, and the launcher started {per_node} on each node. Set it to null.",
    )
    require(
        count % per_node == 0, f"The {count} ranks are spread unevenly over the nodes. Start the same number on each."
    )
    return environment, per_node, count


def _started_by_srun() -> bool:
    """Tells whether this process is one of several tasks of an srun step.

    Lightning looks at the job instead, so it misses srun inside salloc, and mistakes a batch script for a task.
    """
    # At the prompt of `srun --pty bash`, the step's other tasks do not run this command.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not os.isatty(0)


def _adopt_slurm_step() -> tuple[int, int]:
    """Copies the srun step's variables over the job's, and returns the tasks on each node and in total.

    Lightning reads the job's variables, but a step may use only part of a job.
    """
    env = os.environ
    count = int(env["SLURM_STEP_NUM_TASKS"])
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
    require(
        count % nodes == 0 and "," not in env.get("SLURM_STEP_TASKS_PER_NODE", ""),  # an even spread reads "8(x2)"
        f"SLURM spread the {count} tasks unevenly over {nodes} nodes. Give srun --nodes and --ntasks-per-node.",
    )
    per_node = count // nodes
    # Ranks are numbered node by node, as in `Cluster`, even when SLURM distributes its tasks cyclically.
    rank = int(env.get("SLURM_NODEID", 0)) * per_node + int(env.get("SLURM_LOCALID", 0))
    step = {"NTASKS": count, "NNODES": nodes, "NTASKS_PER_NODE": per_node, "PROCID": rank}
    env.update({f"SLURM_{name}": str(value) for name, value in step.items()})
    if "SLURM_STEP_NODELIST" in env:
        env["SLURM_NODELIST"] = env["SLURM_STEP_NODELIST"]
    return per_node, count
