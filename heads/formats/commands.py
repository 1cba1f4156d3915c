"""Builds the command, or the line of Python, that serves an exported head in each engine."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from heads.base import Head
from heads.formats import llama_cpp

TARGET_GGUF = "TARGET.gguf"  # stands for the user's GGUF of the target, whose path we cannot know


@dataclass(frozen=True)
class Launch:
    """Holds what an engine must be told in order to serve an export."""

    head: Head
    method: str  # the engine's name for the drafting method
    folder: str  # the export's name on the Hub, or its folder: an absolute path, or one that starts with a dot
    num_draft_tokens: int
    includes_target: bool  # true if the export is the target's whole checkpoint, with the head inside

    @property
    def target(self) -> str:
        """Returns the model that the engine loads as its target."""
        return self.folder if self.includes_target else as_argument(self.head.target.name)

    @property
    def revision(self) -> str | None:
        """Returns the commit of that model that the engine must load, if the head was made for a chosen one."""
        return None if self.includes_target else self.head.target.pinned_commit

    @property
    def revision_flags(self) -> list[str]:
        return ["--revision", self.revision] if self.revision else []

    @property
    def is_on_hub(self) -> bool:
        return not (self.folder.startswith(".") or Path(self.folder).is_absolute())


def as_argument(name: str) -> str:
    """Keeps a model's or folder's name from being taken for a flag."""
    return f"./{name}" if name.startswith("-") else name


def vllm(launch: Launch) -> str:
    options: dict[str, Any] = {"method": launch.method}
    if not launch.includes_target:
        options["model"] = launch.folder
    options["num_speculative_tokens"] = launch.num_draft_tokens
    return shlex.join(
        ["vllm", "serve", launch.target, *launch.revision_flags, "--speculative-config", json.dumps(options)]
    )


def sglang(launch: Launch) -> str:
    words = ["python", "-m", "sglang.launch_server"]
    words += ["--model-path", launch.target, *launch.revision_flags]
    words += ["--speculative-algorithm", launch.method]
    if not launch.includes_target:
        words += ["--speculative-draft-model-path", launch.folder]
    if launch.method != "DFLASH":
        words += ["--speculative-num-steps", str(launch.num_draft_tokens)]
        words += ["--speculative-eagle-topk", "1"]
    words += ["--speculative-num-draft-tokens", str(launch.num_draft_tokens + 1)]
    window = vars(launch.head.config).get("sliding_window")
    if window and launch.method == "EAGLE3":  # SGLang does not read it from the folder, nor count a token's own key
        words += ["--speculative-draft-window-size", str(window - 1)]
    if not launch.includes_target:
        # Without this flag, the target and the head would each run in their own dtype.
        is_float16 = next(launch.head.parameters()).dtype == torch.float16
        words += ["--dtype", "float16" if is_float16 else "bfloat16"]
    return shlex.join(words)


def trtllm(launch: Launch) -> str:
    options: dict[str, Any] = {"decoding_type": launch.method, "max_draft_len": launch.num_draft_tokens}
    if not launch.includes_target:
        options["speculative_model"] = launch.folder
    if launch.method == "Eagle3":  # TensorRT-LLM does not read the taps from the folder
        options["eagle3_layers_to_capture"] = [tap - 1 for tap in launch.head.taps]
    revision = {"revision": launch.revision} if launch.revision else {}
    config = json.dumps({**revision, "speculative_config": options})
    printer = "printf %s" if "\\" in config else "echo"  # in some shells, echo interprets backslashes
    write_config = f"{printer} {shlex.quote(config)} > draft.yaml"
    return f"{write_config} && trtllm-serve {shlex.quote(launch.target)} --config draft.yaml"


def speculators(launch: Launch) -> str:
    """Gives vLLM only the folder, since the export names its own target and draft size."""
    return shlex.join(["vllm", "serve", launch.folder])


def llama_server(launch: Launch) -> str:
    words = ["llama-server", "--model", TARGET_GGUF, "--spec-type", launch.method]
    if launch.is_on_hub:
        words += ["--spec-draft-hf", launch.folder, "--spec-draft-model", llama_cpp.WEIGHTS]
    else:
        words += ["--spec-draft-model", f"{launch.folder}/{llama_cpp.WEIGHTS}"]
    words += ["--spec-draft-n-max", str(launch.num_draft_tokens)]
    return shlex.join(words)


def assisted_generation(launch: Launch) -> str:
    return f"model.generate(**inputs, {launch.method}=AutoModelForCausalLM.from_pretrained({launch.folder!r}))"


def eagle(launch: Launch) -> str:
    paths = f"base_model_path={launch.head.target.name!r}, ea_model_path={launch.folder!r}"
    return f"EaModel.from_pretrained(use_eagle3={launch.method == 'eagle3'}, {paths})"


def from_pretrained(launch: Launch) -> str:
    return f"{launch.method}.from_pretrained({launch.folder!r})"
