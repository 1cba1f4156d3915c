"""Stands in for `python -m trainer learn`, and does what the files in its --output say.

It notes each start in `starts`, and has a child. It publishes the head that the link `publish` points to. If the link
`exit` appears, it prints what that points to and exits with status 1.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

run = Path(sys.argv[sys.argv.index("--output") + 1])
# This forks. With the vfork of `subprocess`, a parent cannot be stopped while it waits for a stopped child to start.
child = os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600")
start = {"arguments": sys.argv[1:], "pid": os.getpid(), "child": child, "variables": sorted(os.environ)}
with (run / "starts").open("a") as starts:
    starts.write(json.dumps(start) + "\n")
print("Waiting for requests.", file=sys.stderr)
while True:
    if (run / "exit").is_symlink():
        message = os.readlink(run / "exit")
        (run / "exit").unlink()
        sys.exit(message)
    if (run / "publish").is_symlink():
        folder = Path("published", f"{len(list(run.glob('published/*'))) + 1:06}")
        shutil.copytree(run / "publish", run / folder)
        (run / "publish").unlink()
        (run / "next").symlink_to(folder)
        (run / "next").replace(run / "head")
    time.sleep(0.005)
