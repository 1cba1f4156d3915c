"""Writes a head in an engine's layout, and proves it by loading it again."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from heads.base import Head
from heads.formats import deepseek_mtp
from heads.formats.convert import TargetModel, embedding_scale, refit
from heads.formats.engines import OURS, Route, route_for
from heads.formats.llama_config import write_layer_keys
from heads.formats.load import NOTES, NOTES_VERSION, load_head, weights_fingerprint
from heads.formats.mappings import FormatMapping, Settings, Tensors
from heads.formats.native import CONFIG, SavedHead
from heads.registry import build_head
from heads.weights import dtype_name
from spec_common.atomic_io import write_json
from spec_common.checksums import save_tensors
from spec_common.typed_config import nested

# Our fields that an export may change, or may state in another way.
REFITTED = ("draft_vocab_size", "own_lm_head", "bias", "intermediate_size")


class ExportFault(Exception):
    """An export that does not load as the head that it was made from. The fault is ours."""


def write_head(saved: SavedHead, name: str, folder: Path, model: TargetModel) -> None:
    """Fills an empty folder."""
    head = saved.head
    if name == OURS:
        saved.save(folder)
        return _compare(head, load_head(folder).head)
    route = route_for(head, name)
    if route.contract is None:
        stored = deepseek_mtp.save_checkpoint(head, folder)
        again = build_head(head.config, replace(head.target, name=str(folder)))
        again.load_released()
        again.d2t = head.d2t
        return _compare(stored, again)

    fitted = _fitted(head, route, route.contract, model)
    tensors = _tensors(fitted, route.contract)
    if route.contract.carries_embeddings:
        tensors["embed_tokens.weight"] = model().get_input_embeddings().weight.to(next(head.parameters()).dtype)
    if route.contract.weights.endswith(".safetensors"):
        save_tensors(folder / route.contract.weights, tensors, {"format": "pt"})
    else:
        torch.save(tensors, folder / route.contract.weights)
    write_json(folder / CONFIG, nested(_settings(fitted, route.contract) | dict(route.stated)))
    notes = {
        "format_version": NOTES_VERSION,
        **saved.description(),
        "options": {key: value for key, value in vars(head.config).items() if key in REFITTED},
        "weights_fingerprint": weights_fingerprint(route.contract, str(folder)),
        "embedding_scale": embedding_scale(head),
        "token_ids": None if len(fitted.d2t) == len(head.d2t) else head.token_ids.tolist(),
    }
    write_json(folder / NOTES, notes)
    return _compare(head, load_head(folder).head)


def drafts_more_tokens(head: Head, name: str) -> bool:
    """Whether the engine would score with the target's whole output matrix, where the head knows a part."""
    if name == OURS or len(head.d2t) == head.target.vocab_size or head.own_outputs():
        return False
    route = route_for(head, name)
    return not (route.maps_vocabulary or (route.contract and route.contract.forced.get("own_lm_head")))


def _fitted(head: Head, route: Route, contract: FormatMapping, model: TargetModel) -> Head:
    whole = len(head.d2t) == head.target.vocab_size or not route.maps_vocabulary
    options = {**contract.forced, "draft_vocab_size": None if whole else len(head.d2t)}
    if not whole and not head.own_outputs():  # no engine cuts the target's matrix down by itself
        options["own_lm_head"] = True
    return refit(head, options, torch.arange(head.target.vocab_size) if whole else head.token_ids, 1, model)


def _tensors(head: Head, contract: FormatMapping) -> Tensors:
    tensors = {contract.their_name(name): tensor.contiguous() for name, tensor in head.state_dict().items()}
    tensors.pop("embedding_scale.factor", None)
    if head.config.draft_vocab_size is None:
        del tensors["d2t"]
    else:
        tensors["t2d"] = torch.zeros(head.target.vocab_size, dtype=torch.bool).index_fill(0, head.token_ids, True)
    return tensors


def _settings(head: Head, contract: FormatMapping) -> Settings:
    dtype = dtype_name(next(head.parameters()).dtype)
    settings = contract.stated(head) | {"dtype": dtype, "torch_dtype": dtype}
    if contract.layer_keys is not None:
        settings |= {contract.layer_keys + key: value for key, value in write_layer_keys(head).items()}
    for key in contract.keys:
        if (value := getattr(head.config, key.ours)) is not None:
            settings[key.theirs] = key.written(value, head.target)
    return settings


def _compare(head: Head, again: Head) -> None:
    def facts(one: Head) -> dict[str, Any]:
        return {**asdict(one.config), "rope": one.target.rope, "norm_eps": one.target.norm_eps}

    def bits(one: Head) -> Tensors:
        return {name: tensor.flatten().view(torch.uint8) for name, tensor in one.state_dict().items()}

    wanted, found = bits(head), bits(again)
    differing = [key for key, value in facts(head).items() if facts(again)[key] != value]
    differing += [name for name in wanted | found if name not in wanted or not wanted[name].equal(found[name])]
    if differing:
        raise ExportFault(f"the export came back with another {', '.join(differing)}")
