"""Exports tiny heads in other engines' formats, and edits the files."""

import json
from dataclasses import asdict

import torch
from safetensors.torch import load_file, save_file

from decode.core.tree import TreeShape
from heads.formats.engines import FORMATS, GGUF
from heads.formats.export import write_head
from heads.formats.load import SIDECAR
from heads.formats.native import SavedHead
from tests.support import learning, tiny
from trainer.training.precision import serving_copy

DFLASH = {"kind": "dflash", "layers": 2, "block_size": 4, "taps": [1, 3, 5], "mask_token_id": 7}
OPTIONS = {
    "eagle3": {"kind": "eagle3", "taps": [1, 3, 5], "norm_output": True, "intermediate_size": 80},
    "eagle": {"kind": "eagle"},
    "medusa": {"kind": "medusa", "depth": 3},
    "hydra": {"kind": "hydra", "depth": 3, "blocks": 2},
    "hydra++": {"kind": "hydra", "depth": 3, "blocks": 2, "prefix_attention": True},
    "dflash": DFLASH,
    "dspark": DFLASH | {"anchor_predicts": True, "markov_rank": 8, "confidence": True},
    "dflash2": DFLASH | {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4},
}
LOADABLE_FORMATS = [name for name in FORMATS if name != GGUF]
PAIRS = [(engine, method) for engine in LOADABLE_FORMATS for method in FORMATS[engine].variants if method in OPTIONS]
TEXT = torch.arange(20, 60)


def save_target(folder, **changes):
    """Saves and loads a target with eight layers, which is enough for the paper's three taps to differ."""
    return tiny.load(tiny.save_model(folder, num_hidden_layers=8, sharpness=4, **changes), "float32")


def saved_head(target, engine, method, **changes):
    options = OPTIONS[method] | changes
    if (engine, method) == ("eagle", "eagle3"):
        options |= {"taps": [2, 4, 5], "fc_norm": False, "norm_output": False}
    if (engine, method) == (GGUF, "eagle3"):
        options |= {"fc_norm": False, "norm_output": False} | changes
    return SavedHead(serving_copy(tiny.head(target, **options)), target.weights_hash, asdict(TreeShape(3, 2, 6)))


def export(folder, target, engine, method, as_published=False, **changes):
    """Exports a new head, and returns it. With `as_published`, the folder holds only what the engine reads."""
    saved = saved_head(target, engine, method, **changes)
    folder.mkdir(exist_ok=True)
    write_head(saved, engine, folder, target.source.load_model)
    if as_published:
        (folder / SIDECAR).unlink()
    return saved.head


@torch.no_grad()
def logits(head, target, text=TEXT, depth=3):
    """Returns the logits [depth, rows, V] along a text. Tokens that the head cannot draft have -inf."""
    head = head.float()
    head.copy_embeddings(target.embed)
    output = target.output_for(head.token_ids, packed=False)
    rows = torch.arange(len(text) - depth - 1)
    readouts = learning.readouts(head, target, text, rows, depth)
    by_depth = [head.logits(readout, level, output) for level, readout in enumerate(readouts, 1)]
    all_tokens = torch.full((depth, len(rows), target.vocab_size), -torch.inf)
    return all_tokens.index_copy(2, head.token_ids, torch.stack(by_depth))


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, change):
    config = read_config(folder)
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def weights_file(folder):
    (path,) = (path for path in folder.iterdir() if path.suffix in (".safetensors", ".pt"))
    return path


def read_tensors(folder):
    path = weights_file(folder)
    tensors = torch.load(path) if path.suffix == ".pt" else load_file(path)
    return {name: tensor.clone() for name, tensor in tensors.items()}


def edit_tensors(folder, change):
    tensors = read_tensors(folder)
    change(tensors)
    path = weights_file(folder)
    save = torch.save if path.suffix == ".pt" else save_file
    save(tensors, path)
