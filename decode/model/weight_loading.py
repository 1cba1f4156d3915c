"""Loads a model's weights, checks them against its config, and explains the ways in which loading can fail."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, StrictDataclassError
from safetensors import SafetensorError
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from decode.model.lora import without_adapter
from decode.model.vision_language import tower_names
from heads.weights import stored_dtypes
from spec_common.errors import InputError, first_line

MAX_NAMED_TENSORS = 3
# Decoding text needs none of these tensors.
UNUSED = re.compile(
    r"(^|[._])(mtp|nextn)"  # multi-token prediction modules
    r"|(^|[._])(vision|visual|image|audio|multi_modal|mm_projector)"
    r"|\.(inv_freq|cos_cached|sin_cached|masked_bias|causal_mask|position_ids)$"  # buffers that old releases saved
    r"|\.(attn|attention)\.bias$"  # the causal mask, as old releases saved it
    r"|\.(k|v|kv|q|prob)_scale$"  # scales for FP8 attention, which we do not use
)
# AutoGPTQ saves a bias of zeros for every projection, and a group index even where it is implied.
UNUSED_IN_GPTQ = (".bias", ".g_idx")
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
DOWNLOAD_AGAIN = "Download or save the complete model again, with the config that belongs to it."


def load_pretrained(auto_class: Any, name: str, quantization: Mapping[str, Any] | None, **options: Any) -> Any:
    """Loads a model without any adapter, and checks its tensors. `options` are those of `from_pretrained`."""
    with (
        _explaining_unreadable_weights(name),
        explaining_load_errors(name),
        _explaining_backend_errors(name, quantization),
        without_adapter(name) as location,
    ):
        model, report = auto_class.from_pretrained(
            None if "state_dict" in options else location,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # `check_tensors` refuses them by name.
            **options,
        )
    check_tensors(name, model, report, (quantization or {}).get("quant_method"))
    return model


@contextmanager
def explaining_load_errors(name: str) -> Iterator[None]:
    """Turns the errors of transformers and the Hub about a model's files into an `InputError` with advice."""
    try:
        yield
    except InputError:
        raise
    except StrictDataclassError as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"The config of {name} is not valid: {reason}. Correct its config.json.") from error
    except (OSError, ValueError, SafetensorError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise InputError(
                f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
            ) from error
        if Path(name).exists() or isinstance(error, ValueError):
            raise InputError(
                f"{name} cannot be loaded: {first_line(error).rstrip('.')}. "
                "Choose a model with a config, weights and a tokenizer that transformers supports."
            ) from error
        raise InputError(
            f"There is no model at {name}: it is not a folder, and it could not be fetched from the Hub. "
            "Check the name and the network; for a private or gated model, run `hf auth login`."
        ) from error


@contextmanager
def explaining_build_errors(name: str) -> Iterator[None]:
    """Explains why transformers cannot build a model's modules from its config."""
    try:
        yield
    except ImportError as error:
        reason = " ".join(str(error).split()).split(". ")[0]
        raise InputError(f"{name} cannot be built: {reason}. Install that package.") from error
    except (TypeError, KeyError, AttributeError, RuntimeError, AssertionError, ZeroDivisionError) as error:
        raise InputError(
            f"transformers cannot build {name} from its config ({type(error).__name__}: {first_line(error)}). "
            "Correct its config.json, or upgrade transformers."
        ) from error


@contextmanager
def _explaining_unreadable_weights(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, UnpicklingError, EOFError, KeyError) as error:
        reason = first_line(error).rstrip(".")
        raise InputError(f"The weights of {name} cannot be loaded: {reason}. {DOWNLOAD_AGAIN}") from error


@contextmanager
def _explaining_backend_errors(name: str, quantization: Mapping[str, Any] | None) -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError) as error:
        if not quantization or isinstance(error, torch.OutOfMemoryError):
            raise
        advice = "Install that package" if isinstance(error, ImportError) else "Choose another checkpoint or device"
        raise InputError(
            f"{name} is quantised with {quantization.get('quant_method', 'bitsandbytes')}, "
            f"which cannot run here: {first_line(error).rstrip('.')}. {with_kernel_advice(advice, quantization)}."
        ) from error


def with_kernel_advice(advice: str, quantization: Mapping[str, Any]) -> str:
    """Adds the way around MXFP4's kernel, which has no trial at load and so no fallback."""
    if quantization.get("quant_method") == "mxfp4":
        return f"{advice}, or set USE_HUB_KERNELS=0 to expand its experts"
    return advice


def check_tensors(name: str, model: Any, report: Mapping[str, Any], quant_method: str | None) -> None:
    """Refuses a model of which transformers left a weight random, or for which it dropped a tensor that matters.

    `report` is the loading info that `from_pretrained` returns.
    """
    unexpected = [key for key in report["unexpected_keys"] if not _is_unused(key, model, quant_method)]
    mismatched = [f"{key} is {list(found)}, not {list(needed)}" for key, found, needed in report["mismatched_keys"]]
    towers = tuple(f"{tower}." for tower in tower_names(model))
    missing = [key for key in report["missing_keys"] if not key.startswith(towers)]
    kinds = {"missing": missing, "of another shape": mismatched, "unexpected": unexpected}
    faults = [f"{kind}: {_list_some(keys)}" for kind, keys in kinds.items() if keys]
    if faults:
        raise InputError(
            f"The weights of {name} do not match its config.json. Tensors that are {'; '.join(faults)}. "
            f"{DOWNLOAD_AGAIN}"
        )


def mapped_dtype(name: str, revision: str | None) -> torch.dtype | None:
    """Returns the one dtype in which a model's weights are stored, if any. Loading them in it makes no copy."""
    stored = {dtype for key, dtype in stored_dtypes(name, revision).items() if not UNUSED.search(key)}
    return stored.pop() if stored in ({torch.bfloat16}, {torch.float16}, {torch.float32}) else None


def copy_mapped_tensors(model: nn.Module) -> None:
    """Copies into memory the tensors that are still views of a file, so that overwriting it changes nothing."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.device.type != "cpu" or is_traceable_wrapper_subclass(tensor):
            continue
        if not tensor.untyped_storage().resizable():  # torch can resize the memory that it allocated itself
            tensor.data = tensor.data.clone()


def move_tensors(
    model: nn.Module,
    device_of: Callable[[str], torch.device],  # takes a tensor's name
    dtype: torch.dtype | None = None,
    but: Collection[str] = (),
) -> None:
    """Moves all tensors but the named parameters. Tied weights stay tied.

    Unlike in `model.to`, `dtype` applies only to parameters: it would round RoPE's frequencies, which are buffers.
    """
    moved = {
        weight: nn.Parameter(weight.to(device_of(name), dtype), requires_grad=False)
        for name, weight in model.named_parameters()
        if name not in but
    }
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            module.register_parameter(name, moved.get(weight, weight))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device_of(f"{path}.{name}".lstrip("."))))


def _is_unused(key: str, model: Any, quant_method: str | None) -> bool:
    if UNUSED.search(key) or (quant_method == "gptq" and key.endswith(UNUSED_IN_GPTQ)):
        return True
    return _is_mtp_layer(key, model.config.get_text_config()) or _is_outside_the_model(key, model)


def _is_mtp_layer(key: str, config: Any) -> bool:
    """Tells whether a tensor belongs to an MTP module. DeepSeek and GLM store those as layers after the last."""
    layer = re.search(r"(?:^|\.)layers\.(\d+)\.", key)
    if layer is None:
        return False
    count = max(getattr(config, setting, None) or 0 for setting in MTP_COUNTS)
    return 0 <= int(layer[1]) - config.num_hidden_layers < count


def _is_outside_the_model(key: str, model: Any) -> bool:
    """Tells whether a tensor lies in none of the model's own modules, as a value head or a draft head does."""
    owners = (model, model.base_model)
    modules = {name for owner in owners for name, _ in owner.named_children()}
    return modules.isdisjoint(key.split("."))


def _list_some(keys: Collection[str]) -> str:
    named = ", ".join(sorted(keys)[:MAX_NAMED_TENSORS])
    return named if len(keys) <= MAX_NAMED_TENSORS else f"{named} and {len(keys) - MAX_NAMED_TENSORS} more"
