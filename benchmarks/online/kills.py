"""Kills a learning server and its learner in turn with SIGKILL, under traffic, and checks what survives.

    python -m benchmarks.online.kills --model M [--kills N]

Each kill comes once the learner is at work again: during a request, while the learner writes a file, or at a random
moment. It passes if no whole shard or published head is lost, no request fails unless the server was killed, no learner
outlives its server, and a restarted server drafts with the last published head.

The replies are biased towards a token that changes after each kill. So any model, even a random one, keeps publishing.
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count, cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import httpx
import psutil
import yaml

from benchmarks.serve_load import HEADERS, MODEL, running_server
from heads.formats.native import SavedHead
from spec_common.atomic_io import PENDING_SUFFIX
from spec_common.console import out, run_command
from spec_common.errors import InputError, require, require_positive
from spec_common.recording import Recording

RECORD_BYTES = 2**17  # Shards then rotate every few dozen requests.
BURST_REQUESTS = 4
GAP_SECONDS = 0.5
PATIENCE_SECONDS = 600
MOMENTS = ("during a request", "during a write", "at a random moment")
# A small head and short rounds make the learner write and publish often.
RECIPE = {
    "head": {"kind": "eagle3", "attention_heads": 2, "head_dim": 32, "intermediate_size": 64, "draft_vocab_size": 40},
    "tree": {"depth": 3, "top_k": 2, "tokens": 4},
    "loss": {"ce": 1, "kl": 0},
    "train": {"lr": 0.01, "batch_tokens": 128, "depth": 2},
    "data": {"max_length": 64},
    "learn": {"held_out": 8, "passes": 4, "average_steps": 2, "recent": 16},
}


class Traffic(Thread):
    """Sends distinct requests in bursts, with gaps in which the learner works."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.url: str | None = None  # None from a server's kill until the next one is ready
        self.biased_token = 100
        self.outcomes: Counter[str] = Counter()
        self.is_waiting_for_reply = False
        self.done = Event()

    def run(self) -> None:
        with httpx.Client(headers=HEADERS, trust_env=False, timeout=PATIENCE_SECONDS) as client:
            for number in count():
                if self.done.wait(0 if number % BURST_REQUESTS else GAP_SECONDS):
                    return
                if url := self.url:
                    self.outcomes[self._send(client, url, number)] += 1

    def _send(self, client: httpx.Client, url: str, number: int) -> str:
        prompt = [10 + int(digit) for digit in f"{number:06}"]
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 16, "logit_bias": {self.biased_token: 100}}
        self.is_waiting_for_reply = True
        try:
            client.post(f"{url}/v1/completions", json=body).raise_for_status()
        except httpx.HTTPError:
            return "failed" if self.url == url else "cut off with their server"
        finally:
            self.is_waiting_for_reply = False
        return "answered"


class KillTest:
    """Holds the running server, and collects what goes wrong."""

    def __init__(self, model: str, folder: Path) -> None:
        self.recording = folder / "learn" / "recording"
        self.run = folder / "learn" / "run"
        recipe = folder / "recipe.yaml"
        recipe.write_text(yaml.safe_dump(RECIPE))
        self.flags = ["--model", model, "--learn", str(folder / "learn"), "--learn-recipe", str(recipe)]
        self.flags += ["--max-record-bytes", str(RECORD_BYTES)]
        self.traffic = Traffic()
        self.server_stack = ExitStack()
        self.problems: list[str] = []
        self.random = random.Random(0)

    def start_server(self) -> None:
        published = self.published_head()
        process, self.url = self.server_stack.enter_context(running_server(*self.flags))
        self.server = psutil.Process(process.pid)
        card = httpx.get(f"{self.url}/v1/models/{MODEL}", headers=HEADERS, trust_env=False).json()
        if published and max((head["path"] for head in card["heads"]), default="") < published:
            self.problems.append(f"The restarted server does not draft with {published}.")
        self.traffic.url = self.url

    def kill(self, victim: str, moment: str) -> None:
        num_rounds = self.num_rounds()
        wait_for(lambda: self.num_rounds() > num_rounds, "the learner to finish a round")
        (learner,) = [child for child in self.server.children() if "trainer" in child.cmdline()]
        shards = self.shards()
        published = self.published_head()
        if moment == "during a request":
            wait_for(lambda: self.traffic.is_waiting_for_reply and learner.status() == "stopped", "a request", 0.002)
        elif moment == "during a write":
            wait_for(self.is_writing, "a write", 0.002)
        else:
            time.sleep(self.random.uniform(0, 2))

        if victim == "server":
            self.traffic.url = None
            self.server.kill()
        else:
            learner.kill()
        wait_for(lambda: is_dead(learner), "the learner to end")
        self.check_shards(shards)
        self.check_heads(published)
        self.traffic.biased_token += 1
        if victim == "server":
            self.server_stack.close()
            self.start_server()

    def num_rounds(self) -> int:
        metrics = self.run / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def is_writing(self) -> bool:
        return any(any(folder.glob(f".*{PENDING_SUFFIX}")) for folder in (self.run, self.run / "published"))

    def published_head(self) -> str:
        link = self.run / "head"
        return str(link.resolve()) if link.is_symlink() else ""

    def shards(self) -> dict[str, bytes]:
        found = {}
        for path in sorted(self.recording.glob("rows-*")):
            with suppress(FileNotFoundError):
                found[path.name] = path.read_bytes()
        return found

    def check_shards(self, before: dict[str, bytes]) -> None:
        """A shard may be gone only if it was among the oldest of a full recording."""
        after = self.shards()
        is_full = sum(map(len, after.values())) > 0.8 * RECORD_BYTES
        for name, content in before.items():
            was_rotated = is_full and name < min(after)
            if not was_rotated and not after.get(name, b"").startswith(content):
                self.problems.append(f"{name} was lost or changed.")
        recording = Recording(self.recording)
        numbers = [row.number for row in recording.rows()]
        if recording.damaged_rows or numbers != sorted(set(numbers)):
            self.problems.append("The recording has damaged rows, or numbers that do not rise.")
        self.last_row = numbers[-1]

    def check_heads(self, before: str) -> None:
        if self.published_head() < before:
            self.problems.append(f"{before} is no longer published, and no later head is.")
        folders = {*map(str, self.run.glob("published/[0-9]*")), self.published_head()} - {""}
        newest = sorted(folders)[-2:]  # A kill may come while the oldest is being deleted.
        for folder in newest:
            try:
                SavedHead.load(folder)
            except InputError as error:
                self.problems.append(str(error))


def wait_for(condition: Callable[[], object], what: str, interval: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"It waited {PATIENCE_SECONDS} s for {what}. Read the log above.")
        time.sleep(interval)


def is_dead(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args(argv)
    require_positive(args, "kills", prefix="--")
    with TemporaryDirectory() as folder:
        test = KillTest(args.model, Path(folder).resolve())
        with test.server_stack:
            test.start_server()
            test.traffic.start()
            for number, victim, moment in zip(range(1, args.kills + 1), cycle(("learner", "server")), cycle(MOMENTS)):
                test.kill(victim, moment)
                head = Path(test.published_head()).name or "none"
                out.print(f"Kill {number}: the {victim}, {moment}. Last row: {test.last_row}. Head: {head}.")
            test.traffic.done.set()
            test.traffic.join()
            test.server.terminate()
            wait_for(lambda: is_dead(test.server), "the server to end")
        require(test.published_head(), "No head was published, so none could be lost. Raise --kills.")
    outcomes = test.traffic.outcomes
    out.print(f"Requests: {', '.join(f'{number} {name}' for name, number in outcomes.items())}.")
    require(not outcomes["failed"], "Requests failed while their server was alive.")
    require(not test.problems, " ".join(test.problems))
    out.print("No shard or published head was lost, and no request failed while its server was alive.")


if __name__ == "__main__":
    run_command(main)
