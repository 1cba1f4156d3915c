"""Checks that a checkpoint's tensors are the ones that its config describes, and frees a model from its files."""

import json
import re
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from heads.weights import find_file
from spec_common.errors import InputError, require

MODELOPT_CONFIG = "hf_quant_config.json"
MOST_NAMED = 3
# Decoding text needs none of these tensors.
UNUSED = re.compile(
    r"(^|[._])(mtp|nextn)"  # multi-token prediction modules
    r"|(^|[._])(vision|visual|image|audio|multi_modal|mm_projector)"
    r"|\.(inv_freq|cos_cached|sin_cached|masked_bias|causal_mask|position_ids)$"  # buffers that old releases saved
    r"|\.(attn|attention)\.bias$"  # the causal mask, as old releases saved it
    r"|\.(k|v|kv|q|prob)_scale$"  # scales for a quantised KV cache, which ours is not
)
# AutoGPTQ saves a bias of zeros for every projection, and a group index even where it is implied.
UNUSED_IN_GPTQ = (".bias", ".g_idx")
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def check_not_modelopt(name: str) -> None:
    """Refuses quantisation that is stated only in ModelOpt's own file, since transformers would drop its scales."""
    path = find_file(name, MODELOPT_CONFIG)
    if path is None:
        return
    try:
        settings = json.loads(path.read_bytes())
        algorithm = settings.get("quantization", settings)["quant_algo"]
    except (ValueError, KeyError, TypeError, AttributeError):
        algorithm = "an unknown format"
    require(
        algorithm is None,  # only the KV cache is quantised
        f"{name} is quantised with NVIDIA ModelOpt ({algorithm}, in {MODELOPT_CONFIG}), whose scales we do not read. "
        "Choose the unquantised model, or a checkpoint with a quantization_config in its config.json.",
    )


def check_tensors(name: str, model: Any, report: Mapping[str, Any], quant_method: str | None) -> None:
    """Refuses a model of which transformers left a weight random, or for which it dropped a tensor that matters.

    `report` is the loading info that `from_pretrained` returns.
    """
    unexpected = [key for key in report["unexpected_keys"] if not _is_unused(key, model, quant_method)]
    mismatched = [f"{key} is {list(found)}, not {list(needed)}" for key, found, needed in report["mismatched_keys"]]
    kinds = {"missing": report["missing_keys"], "of another shape": mismatched, "unexpected": unexpected}
    faults = [f"{kind}: {_some_of(keys)}" for kind, keys in kinds.items() if keys]
    if faults:
        raise InputError(
            f"The weights of {name} do not match its config.json. Tensors that are {'; '.join(faults)}. "
            "Fetch or save the model again, whole, with the config that belongs to it."
        )


def copy_mapped_tensors(model: nn.Module) -> None:
    """Copies into memory the tensors that are still views of a file, so that overwriting it changes nothing."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.device.type != "cpu" or is_traceable_wrapper_subclass(tensor):
            continue
        if not tensor.untyped_storage().resizable():  # torch can resize the memory that it allocated itself
            tensor.data = tensor.data.clone()


def _is_unused(key: str, model: Any, quant_method: str | None) -> bool:
    if UNUSED.search(key) or (quant_method == "gptq" and key.endswith(UNUSED_IN_GPTQ)):
        return True
    return _is_mtp_layer(key, model.config.get_text_config()) or _is_beside_the_model(key, model)


def _is_mtp_layer(key: str, config: Any) -> bool:
    """DeepSeek and GLM store their multi-token prediction modules as further layers, after the last."""
    layer = re.search(r"(?:^|\.)layers\.(\d+)\.", key)
    if layer is None:
        return False
    count = max(getattr(config, setting, None) or 0 for setting in MTP_COUNTS)
    return 0 <= int(layer[1]) - config.num_hidden_layers < count


def _is_beside_the_model(key: str, model: Any) -> bool:
    """A value head or a draft head that was saved with a model lies in none of the model's own modules."""
    owners = (model, model.base_model)
    modules = {name for owner in owners for name, _ in owner.named_children()}
    return modules.isdisjoint(key.split("."))


def _some_of(keys: Collection[str]) -> str:
    named = ", ".join(sorted(keys)[:MOST_NAMED])
    return named if len(keys) <= MOST_NAMED else f"{named} and {len(keys) - MOST_NAMED} more"
