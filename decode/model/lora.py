"""Loads a LoRA adapter in PEFT's format, from disk or from the Hub."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from heads.weights import find_file
from spec_common.errors import InputError, require, require_package

CONFIG = "adapter_config.json"
MAX_QUOTED_CHARACTERS = 400  # PEFT's errors can list every tensor.


class Adapter:
    """Holds an adapter's settings and the path of its weights, and applies it to a model."""

    def __init__(self, name: str) -> None:
        path = find_file(name, CONFIG)
        if path is None:
            raise InputError(
                f"There is no adapter at {name}: no folder or Hub repository of that name has {CONFIG}. "
                "Check the name and the network; for a private one, run `hf auth login`."
            )
        self.name = name
        self.settings = _read_settings(path)
        self.base: str | None = self.settings.pop("base_model_name_or_path", None)
        kind = "activated LoRA" if self.settings.get("alora_invocation_tokens") else self.settings.get("peft_type")
        require(
            kind == "LORA",
            f"The adapter {name} is of type {kind}, not plain LoRA. "
            "If PEFT can merge it, save the merged model and name that.",
        )
        weights = find_file(name, "adapter_model.safetensors") or find_file(name, "adapter_model.bin")
        if weights is None:
            raise InputError(f"The adapter {name} has no adapter_model.safetensors. Save or download it again.")
        require_package("peft", f"The adapter {name}")
        self.weights = weights

    def check(self, skeleton: Any, base: str) -> None:
        """Refuses an adapter that does not fit `skeleton`, a model on the meta device. It modifies `skeleton`."""
        with warnings.catch_warnings(action="ignore"):  # Each copy to the meta device gives a warning.
            # PiSSA and its like start from a decomposition of the base's weights, and there are none.
            self._attach(skeleton, base, init_lora_weights=True)

    def apply(self, model: Any, base: str, merge: bool) -> Any:
        """Returns the model with the adapter, which is either merged into its weights or kept as separate layers."""
        wrapped = self._attach(model, base)
        if not merge:
            return wrapped.get_base_model()
        _untie_if_adapted(model)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*tie")
            return wrapped.merge_and_unload()

    def _attach(self, model: Any, base: str, **changes: Any) -> Any:
        from peft import LoraConfig, PeftModel

        try:
            config = LoraConfig.from_pretrained(self.name)
            vars(config).update(changes)
            # By default PEFT only warns of weights that are missing or left over.
            return PeftModel.from_pretrained(
                model, self.name, config=config, torch_device="cpu", strict_adapter_check="error"
            )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, SafetensorError, UnpicklingError, EOFError) as error:
            first_lines = " ".join(str(error).splitlines()[:2])
            reason = " ".join(first_lines.split())[:MAX_QUOTED_CHARACTERS].rstrip(".")
            raise InputError(
                f"The adapter {self.name} cannot be applied to {base}: {reason}. Check that its files are complete, "
                f"and use the model that it was trained on ({self.base or 'unknown'})."
            ) from error


def base_and_adapter(name: str, adapter: str | None, commit: str | None) -> tuple[str, Adapter | None]:
    """Returns the base model's name and the adapter, if there is one. `name` may itself be an adapter."""
    if not find_file(name, CONFIG, commit):
        return name, None if adapter is None else Adapter(str(adapter))
    require(adapter is None, f"{name} is an adapter, and so is {adapter}. Give the base model and one of them.")
    lora = Adapter(name)
    base = name if (Path(name) / "config.json").exists() else lora.base
    if not base or not find_file(base, "config.json"):
        raise InputError(
            f"{name} is an adapter, and there is no model at the base that it names ({base or 'none'}). "
            "Name the base as the model and this as the adapter; for a gated base, run `hf auth login`."
        )
    require(
        base == name or not find_file(base, CONFIG),
        f"{name} is an adapter of {base}, which is an adapter too. Merge that one first, and name it as the model.",
    )
    return base, lora


@contextmanager
def without_adapter(name: str) -> Iterator[str]:
    """Yields a name under which transformers finds a model alone, even if an adapter lies in its folder.

    It would otherwise attach the adapter, and report on that one's tensors in place of the model's.
    """
    if not (Path(name) / CONFIG).exists():
        yield name
        return
    with TemporaryDirectory() as folder:
        for path in Path(name).absolute().iterdir():
            if path.name != CONFIG:
                (Path(folder) / path.name).symlink_to(path)
        yield folder


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object. Save or download the adapter again.") from error


def _untie_if_adapted(model: Any) -> None:
    """Unties the embedding and the output layer if either is adapted, so that a merge into one spares the other."""
    embedding = model.get_input_embeddings()
    output_layer = model.get_output_embeddings()
    # PEFT's wrappers hold the original module as a child.
    if list(embedding.children()) or list(output_layer.children()):
        embedding_weights = {id(weight) for weight in embedding.parameters()}
        for module in output_layer.modules():
            if type(module) is nn.Linear and id(module.weight) in embedding_weights:
                module.weight = nn.Parameter(module.weight.clone(), requires_grad=False)
