"""Runs a rank that `LocalProcesses` has started: python -m decode.parallel FOLDER DEVICE RANK SIZE PARENT."""

import os
import sys
import time
from pathlib import Path
from shutil import rmtree
from threading import Thread
from typing import NoReturn

import transformers

from decode.parallel.group import NO_TIMEOUT
from decode.parallel.lifeline import INTERVAL_SECONDS
from decode.parallel.local_processes import DEATH_SECONDS, loopback_only, ready_key, store_in
from decode.parallel.ranks import RANK_LOST, Ranks, init_process_group, local_device
from spec_common.console import print_exit_message


def main(folder: Path, device_type: str, rank: int, size: int, parent_id: int) -> NoReturn:
    def end_with_parent() -> NoReturn:
        """The lifeline would not notice before it is connected, nor while a forked process holds its sockets."""
        while os.getppid() == parent_id:
            time.sleep(INTERVAL_SECONDS)
        if rank == 1:
            rmtree(folder, ignore_errors=True)
            print_exit_message("error: rank 0 was killed, so the other ranks have ended too.")
        os._exit(0)

    def end(reason: str) -> NoReturn:
        """The first rank reports the reason. If it is the one that was lost, the watcher does."""
        if reason == RANK_LOST:
            watcher.join(DEATH_SECONDS + INTERVAL_SECONDS)
        os._exit(0)

    watcher = Thread(target=end_with_parent, daemon=True)
    watcher.start()
    transformers.logging.disable_progress_bar()
    device = local_device(device_type, rank)
    store = store_in(folder)
    store.set(ready_key(rank), "")
    with loopback_only():
        init_process_group(device, store, rank, size)
        # The first rank may be suspended for any time.
        Ranks(device, NO_TIMEOUT, end).follow_to_the_end()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
