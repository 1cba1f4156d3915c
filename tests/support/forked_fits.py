"""Runs several `fit`s in turn, each on ranks that are forked from one process, so the libraries are imported once.

The argument is a JSON file with a list of runs. Each has `flags`, `ranks` and perhaps `killed_in_step`, in which rank
0 kills itself with SIGKILL. The ranks' exit statuses are added to each run in the file. A run of one rank is not
forked, so those that come first also import what the others will need.
"""

import gc
import ipaddress
import json
import multiprocessing
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import psutil

from spec_common.console import run_command
from tests.support.processes import free_port
from trainer.cli.main import main
from trainer.data.hidden_state_cache import HiddenStateCache
from trainer.distributed import collectives, sharded_layers
from trainer.training.module import HeadModule


def assert_listens_only_on_loopback():
    addresses = [link.laddr.ip for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN]
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def run_rank(run, rank, port):
    os.environ.update(WORLD_SIZE=str(run["ranks"]), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)  # `fit` must set it.
    original = HeadModule.training_step

    def training_step(module, *args):
        assert_listens_only_on_loopback()
        if rank == 0 and module.step + 1 == run.get("killed_in_step"):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(module, *args)

    HeadModule.training_step = training_step
    if rank in (1, 2):  # One rank in each group of two then has to compute hidden states while the other has none to.
        HiddenStateCache.get = lambda *_: None
    sys.argv[1:] = [*run["flags"], f"--parallel.ranks={run['ranks']}"]
    run_command(main)


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", WANDB_MODE="disabled")
    import_module("deepspeed")
    # With these sizes, a tiny head's weights have several parts and pieces too, which cross the shards' ends.
    sharded_layers.PART_ELEMENTS = 3 * 16 * 64
    collectives.PIECE_ELEMENTS = 3001
    path = Path(sys.argv[1])
    runs = json.loads(path.read_text())
    fork = multiprocessing.get_context("fork")
    for run in runs:
        if run["ranks"] == 1:
            main(run["flags"])
            continue
        gc.freeze()  # Otherwise each rank's garbage collector would copy all the memory that it shares.
        port = free_port()
        processes = [fork.Process(target=run_rank, args=(run, rank, port)) for rank in range(run["ranks"])]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        run["statuses"] = [process.exitcode for process in processes]
    path.write_text(json.dumps(runs))
