"""Carries out the flags with which `serve` records its traffic, runs a learner and follows a published head."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from decode.constants import KEY_VARIABLE, KV_CACHE_FRACTION, MAX_RECORD_BYTES, SHARED_KV_CACHE_FRACTION
from decode.core import hardware
from decode.drafters.base import DecodingConfig
from decode.drafters.head.configs import HeadDecodingConfig
from decode.llm import LLM
from decode.model.checkpoint import ModelCheckpoint
from decode.model.description import check_takes_heads
from decode.parallel.ranks import ranks_on_this_node
from spec_common.errors import InputError, require
from spec_common.recording import FOLDER_MODE, MIN_BYTES, RecordedTarget, RecordingWriter

if TYPE_CHECKING:
    from decode.server.app import Service

# Under torchrun, the learner would take these to mean that it is one of the server's ranks.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
PACKAGES_FOLDER = Path(__file__).parents[2]

logger = logging.getLogger(__name__)


def loads_heads(args: Namespace) -> bool:
    """Tells whether the server may gain a head that --drafter does not name."""
    return args.learn is not None or args.watch_head is not None


class Learning:
    """Checks the flags when it is made. With none of them, its methods do nothing."""

    def __init__(
        self, args: Namespace, configs: Sequence[DecodingConfig], open_checkpoint: Callable[[], ModelCheckpoint]
    ) -> None:
        self.args = args
        self.heads = [config for config in configs if isinstance(config, HeadDecodingConfig)]
        self.open_checkpoint = open_checkpoint
        self.num_serving_gpus = max(args.gpus, ranks_on_this_node(args.tensor_parallel_size))
        self.folder = _path(args.learn, "--learn")
        self.recording = _path(args.record, "--record")
        self.watched_head = _path(args.watch_head, "--watch-head")
        self._check_flags()
        if self.folder:
            self.recording = self.folder / "recording"
            self.watched_head = self.folder / "run" / "head"
        self.writer: RecordingWriter | None = None

    @property
    def kv_cache_fraction(self) -> float:
        """By default, a GPU keeps room for a learner that shares it. A CPU's cache takes only the pages in use."""
        if self.args.kv_cache_fraction is not None:
            return self.args.kv_cache_fraction
        shares_gpu = self.folder and self.args.learn_gpu is None and hardware.default_device().type != "cpu"
        return SHARED_KV_CACHE_FRACTION if shares_gpu else KV_CACHE_FRACTION

    @contextmanager
    def claiming_folder(self) -> Iterator[None]:
        """Opens the recording. Enter it before the weights load, so that a folder is refused early."""
        if not (self.recording or self.watched_head):
            yield
            return
        source = self.open_checkpoint()
        check_takes_heads(source.spec)
        with ExitStack() as stack:
            if self.folder:
                self._make_run_folder(self.folder)
            if self.recording:
                max_bytes = self.args.max_record_bytes or MAX_RECORD_BYTES
                self.writer = stack.enter_context(RecordingWriter(self.recording, _recorded_target(source), max_bytes))
            yield

    @contextmanager
    def running(self, llm: LLM, service: "Service") -> Iterator[None]:
        """Runs the recorder, the learner and the watch for heads. A head that is already published is loaded first."""
        from decode.server.head_reload import watching_head  # These need the server's optional packages.
        from decode.server.learner import Learner
        from decode.server.recorder import Recorder

        with ExitStack() as stack:
            if self.writer:
                service.recorder = stack.enter_context(Recorder(self.writer, service.metrics))
                logger.info("Recording in %s. It holds users' prompts and replies.", self.recording)
            if self.watched_head:
                self._warn_of_changing_text(llm)
                stack.enter_context(watching_head(self.watched_head, llm.load_head, service.metrics))
            if self.folder:
                shares_device = self.args.learn_gpu is None
                learner = Learner(self.learner_command(), self.learner_environment(), shares_device, service.metrics)
                service.learner = stack.enter_context(learner)
            yield

    def learner_command(self) -> list[str]:
        """-P keeps a trainer.py in the working directory from being run in place of ours."""
        assert self.folder
        command = [sys.executable, "-P", "-m", "trainer", "learn"]
        command += ["--from", str(self.recording), "--output", str(self.folder / "run")]
        if self.args.learn_recipe:
            command += ["--recipe", self.args.learn_recipe]
        if self.heads:
            command += ["--train.warm_start", self.heads[0].model_name]
        if self.args.learn_gpu is None and self.num_serving_gpus > 1 and torch.cuda.device_count():
            command += ["--target.gpus", str(self.num_serving_gpus)]
        return command

    def learner_environment(self) -> dict[str, str]:
        left_out = (KEY_VARIABLE, *RANK_VARIABLES)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
        # A checkout that is not installed is otherwise found only through the working directory.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGES_FOLDER)]))
        environment["PYTHONUNBUFFERED"] = "1"
        gpu = self.args.learn_gpu
        if gpu is not None:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu].strip() if visible else str(gpu)
        return environment

    def _check_flags(self) -> None:
        args = self.args
        require(
            not (self.folder and (self.recording or self.watched_head)),
            "--learn records and watches in its own folder. Drop --record and --watch-head, or drop --learn.",
        )
        for flag, value in (("--learn-recipe", args.learn_recipe), ("--learn-gpu", args.learn_gpu)):
            require(value is None or self.folder, f"{flag} needs --learn. Add that, or drop it.")
        require(args.learn_recipe != "", "--learn-recipe is empty. Name a recipe, or drop the flag.")
        if args.max_record_bytes is not None:
            require(self.folder or self.recording, "--max-record-bytes needs --record or --learn. Add one, or drop it.")
            require(
                args.max_record_bytes >= MIN_BYTES,
                f"--max-record-bytes is {args.max_record_bytes}. Set it to {MIN_BYTES} or more.",
            )
        require(
            len(self.heads) <= 1 or not loads_heads(args),
            f"--drafter names {len(self.heads)} heads, and only a single head can be replaced. Keep one of them.",
        )
        require(
            not self.folder or all(head.speculative_model for head in self.heads),
            "--learn starts from a head's folder, and cannot start from --drafter mtp. Train one from the module with "
            "`fit`, or drop --drafter.",
        )
        if args.learn_gpu is not None:
            found = torch.cuda.device_count()
            require(
                self.num_serving_gpus <= args.learn_gpu < found,
                f"--learn-gpu is {args.learn_gpu}. This machine shows {found} GPUs, counted from 0, and the server "
                f"takes the first {self.num_serving_gpus}. Name another, or drop the flag to share the device.",
            )

    def _make_run_folder(self, folder: Path) -> None:
        """Heads and checkpoints hold users' text too, so their folder is as private as the recording."""
        try:
            folder.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
            (folder / "run").mkdir(FOLDER_MODE, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot learn in {folder}: {error.strerror}. Choose another folder.") from error

    def _warn_of_changing_text(self, llm: LLM) -> None:
        if llm.engine_thread.engine.runner.verifier.depends_on_draft:
            logger.warning(
                "With --acceptance %s, a reply depends on the draft, so each new head changes the text of a seed. "
                "With the default, no head can change any text.",
                self.args.acceptance,
            )


def _path(given: str | None, flag: str) -> Path | None:
    require(given != "", f"{flag} is empty. Name a folder, or drop the flag.")
    return None if given is None else Path(given).expanduser().absolute()


def _recorded_target(source: ModelCheckpoint) -> RecordedTarget:
    weights_hash = None
    with suppress(InputError):  # Weights under an unusual file name have no hash.
        weights_hash = source.weights_hash
    return RecordedTarget(
        model=_name_from_anywhere(source.name),
        tokenizer_hash=source.spec.tokenizer_hash,
        vocab_size=source.spec.vocab_size,
        weights_hash=weights_hash,
        adapter=source.adapter and _name_from_anywhere(source.adapter),
        dtype=str(source.dtype).removeprefix("torch."),
        weights=source.weights,
        revision=source.pinned_commit,
    )


def _name_from_anywhere(name: str) -> str:
    """Returns a folder's absolute path, or a Hub name as it is."""
    return os.path.abspath(name) if os.path.exists(name) else name
