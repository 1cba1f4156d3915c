"""Where a run's ranks come from: torchrun, SLURM, or else Lightning's launcher, which repeats the command."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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

from decode.core import hardware
from spec_common.console import log
from spec_common.errors import InputError, first_line, is_installed, require
from trainer.config.schema import Recipe
from trainer.distributed.children import Children
from trainer.distributed.collectives import Ranks
from trainer.distributed.watchdog import Watchdog
from trainer.distributed.zero_config import zero_config

MEETING_TIMEOUT = timedelta(minutes=15)


class Cluster:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.kind = recipe, hardware.default_device().type
        gpus, each = torch.cuda.device_count() if self.kind == "cuda" else 0, recipe.target.gpus
        self.environment, self.per_node, self.count = _find_launcher(recipe.parallel.ranks, max(1, gpus // each))
        require(
            self.per_node * each <= gpus or (self.kind, each) == ("cpu", 1),
            f"{self.per_node} ranks on this node with target.gpus {each} need {self.per_node * each} GPUs, and "
            f"{gpus} are visible. Lower parallel.ranks or target.gpus; under SLURM, let each task see all GPUs.",
        )
        self.local_rank = self.environment.local_rank()
        self.rank = self.environment.node_rank() * self.per_node + self.local_rank
        # DeepSpeed puts a rank's head on the GPU of its local number, so its further GPUs come after all those.
        indices = range(self.local_rank, self.per_node * each, self.per_node)
        self.devices = [torch.device("cuda", index) for index in indices] if gpus else [torch.device("cpu")]
        self.zero = zero_config(recipe, self.count)
        require(
            self.zero is None or is_installed("deepspeed"),
            "Several ranks, and the keys under parallel, need DeepSpeed. Run `pip install deepspeed`, "
            "or set --parallel.ranks 1 and remove the other keys under parallel.",
        )

    @contextmanager
    def running(self) -> Iterator[tuple[L.Trainer, Ranks]]:
        """Starts the ranks, unless a launcher has. Within, an error on one ends them all."""
        trainer = self._trainer()
        if self.zero is None:
            yield trainer, Ranks(device=self.devices[0])
            return
        with Children(_launch(trainer.strategy.launcher)).watching():
            ranks = self._meet()
            with Watchdog(ranks, speaks=self.local_rank == 0).watching():
                yield trainer, ranks
        dist.destroy_process_group()

    def _trainer(self) -> L.Trainer:
        # Lightning's banners, and its use of a class that torch has deprecated, are nothing that a user can act on.
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        for advice in (".*LeafSpec", ".*`srun` command is available"):
            warnings.filterwarnings("ignore", advice)
        options: dict = {"plugins": [self.environment]}
        if self.zero is not None:
            from trainer.distributed.zero_strategy import zero_strategy  # one device needs no DeepSpeed

            options = {"strategy": zero_strategy(self.zero, self.environment, self.kind)}
        return L.Trainer(
            accelerator=self.kind,
            devices=self.per_node,
            num_nodes=self.count // self.per_node,
            max_epochs=1,  # the plan of steps runs through all of the recipe's
            accumulate_grad_batches=-(-self.recipe.train.accumulate // self.count),
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )

    def _meet(self) -> Ranks:
        address, port, device = self.environment.main_address, self.environment.main_port, self.devices[0]
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        log.print(f"Starting {self.count} ranks at {address}:{port}, {self.per_node} on each node")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            store, *_ = next(dist.rendezvous("env://", self.rank, self.count, timeout=MEETING_TIMEOUT))
        except dist.DistError as error:
            raise InputError(
                f"The {self.count} ranks did not all meet at {address}:{port}: {first_line(error).rstrip('.')}. "
                "Check that the port is free and every node reaches it; under SLURM, start fit with srun."
            ) from error
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(f"headstart/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.count, timeout=MEETING_TIMEOUT)
        return Ranks(self.rank, self.count, device, store)


def _launch(launcher: Any) -> list[Popen]:
    """Has Lightning start the other ranks, unless torchrun or srun has, and returns the processes that it started."""
    launcher.launch(lambda: None)
    processes = list(launcher.procs)
    # Lightning's observer holds this list, and would answer a rank's death by killing every rank without a word.
    launcher.procs.clear()
    launcher.procs = processes
    return processes


def _find_launcher(wanted: int | None, default: int) -> tuple[ClusterEnvironment, int, int]:
    """Its environment, the ranks on each node, and those on all."""
    environment: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
        per_node, count = int(os.environ["LOCAL_WORLD_SIZE"]), environment.world_size()
    elif _started_by_srun():
        per_node, count = _adopt_slurm_step()
        environment = SLURMEnvironment(auto_requeue=False)
    else:  # named, or Lightning would look for MPI wherever mpi4py is installed
        environment, per_node = LightningEnvironment(), wanted or default
        count = int(os.environ.get("WORLD_SIZE", per_node))
        require(
            count == per_node,
            f"WORLD_SIZE is {count}, and fit would start {per_node} on this node. "
            "Start several nodes with torchrun or srun; on one, unset WORLD_SIZE and set parallel.ranks.",
        )
    require(
        wanted in (None, per_node),
        f"parallel.ranks is {wanted}, and the launcher started {per_node} on each node. Set it to null.",
    )
    require(count % per_node == 0, f"The {count} ranks are uneven over the nodes. Start as many on each.")
    return environment, per_node, count


def _started_by_srun() -> bool:
    """Lightning goes by the job, and so misses srun inside salloc, and takes a batch script for one of its tasks."""
    # At the prompt of `srun --pty bash`, the step's other tasks do not run this command.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not os.isatty(0)


def _adopt_slurm_step() -> tuple[int, int]:
    """The tasks on each node, and on all. Lightning reads the job's variables, and a step may be only part of a job."""
    env = os.environ
    count = int(env["SLURM_STEP_NUM_TASKS"])
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
    require(
        count % nodes == 0 and "," not in env.get("SLURM_STEP_TASKS_PER_NODE", ""),  # even ones read "8(x2)"
        f"SLURM spread the {count} tasks unevenly over {nodes} nodes. Give srun --nodes and --ntasks-per-node.",
    )
    per_node = count // nodes
    # As `Cluster` numbers the ranks, also where SLURM deals its tasks out in turn.
    rank = int(env.get("SLURM_NODEID", 0)) * per_node + int(env.get("SLURM_LOCALID", 0))
    step = {"NTASKS": count, "NNODES": nodes, "NTASKS_PER_NODE": per_node, "PROCID": rank}
    env.update({f"SLURM_{name}": str(value) for name, value in step.items()})
    if "SLURM_STEP_NODELIST" in env:
        env["SLURM_NODELIST"] = env["SLURM_STEP_NODELIST"]
    return per_node, count
