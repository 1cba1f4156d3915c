"""Writes a draft model as an ordinary language model: a transformers folder, or a GGUF file with its tokenizer."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from heads.embeddings import resized
from heads.formats import llama_cpp
from heads.formats.mappings import FormatMapping, Settings, Tensors
from heads.formats.native import CONFIG, WEIGHTS
from heads.models.draft_model import DraftModel
from heads.weights import dtype_name
from spec_common.atomic_io import write_json
from spec_common.checksums import save_tensors
from spec_common.errors import require

TRANSFORMERS = FormatMapping("draft_model", renames=[(r"^(?!lm_head)", "model.")], layer_prefix=None)
GGUF = FormatMapping(
    "draft_model",
    renames=[(r"^layers\.", "blk."), (r"^embed_tokens\.", "token_embd."), *llama_cpp.SHARED_RENAMES],
    layer_prefix=None,
    weights_file=llama_cpp.WEIGHTS,
)
# These are llama.cpp's numbers for the types of token.
NORMAL_TOKEN = 1
CONTROL_TOKEN = 3
UNUSED_TOKEN = 5


def write_transformers(head: DraftModel, folder: Path) -> tuple[Tensors, Tensors]:
    """Writes the model and its target's tokenizer. Returns the tensors, and those that transformers loads."""
    tensors = {TRANSFORMERS.stored_name(name): tensor for name, tensor in _whole_model(head).items()}
    save_tensors(folder / WEIGHTS, tensors, {"format": "pt"})
    settings = head.pretrained_config.to_diff_dict()
    settings |= {"num_hidden_layers": len(head.layers), "tie_word_embeddings": False}
    settings["vocab_size"] = head.target.vocab_size
    settings["dtype"] = dtype_name(head.lm_head.weight.dtype)
    if "layer_types" in settings:
        settings["layer_types"] = ["full_attention"] * len(head.layers)
    write_json(folder / CONFIG, settings)
    _tokenizer_of(head).save_pretrained(folder)
    return tensors, AutoModelForCausalLM.from_pretrained(folder, dtype="auto").state_dict()


def write_gguf(head: DraftModel, folder: Path) -> tuple[Tensors, Tensors]:
    """Writes the GGUF file. Returns its tensors, and those that are read back from it."""
    spec = head.spec
    family = head.pretrained_config.model_type
    architecture = family if family.startswith("qwen") else "llama"
    tensors = {}
    for name, tensor in _whole_model(head).items():
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = llama_cpp.interleave_rope_pairs(tensor, spec.head_dim)
        tensors[GGUF.stored_name(name)] = llama_cpp.in_ggml_type(tensor)
    if spec.rope["rope_type"] != "default":
        tensors["rope_freqs.weight"] = llama_cpp.rope_divisors(spec)
    sizes = llama_cpp.layer_keys(spec, len(head.layers)) | {"vocab_size": head.target.vocab_size}
    keys = {f"{architecture}.{name}": value for name, value in sizes.items()} | _tokenizer_keys(head)
    path = folder / GGUF.weights_file
    llama_cpp.write_gguf(path, architecture, keys, tensors)
    return tensors, llama_cpp.read_gguf_tensors(path)


def gguf_problems(head: Any) -> list[str]:
    """Returns the reason, if there is one, why we cannot write the model into a GGUF file."""
    if head.pretrained_config.model_type.startswith("qwen") and head.spec.rope["rope_type"] != "default":
        return ["We cannot write a Qwen model's scaled RoPE into a GGUF file. Choose transformers."]
    if _is_gone(head.target.name):  # A dry run has only the target's shapes.
        return []
    description = _describe(_tokenizer_of(head))
    if description["model"]["type"] == "BPE" and "ByteLevel" in json.dumps(description["pre_tokenizer"]):
        return []
    return [
        "We write only byte-level BPE tokenizers into a GGUF file. "
        "Choose transformers, and convert that with llama.cpp's convert_hf_to_gguf.py."
    ]


def _whole_model(head: DraftModel) -> Tensors:
    """Returns the weights with an output row for every token. One outside the draft vocabulary keeps its old row."""
    dtype = head.lm_head.weight.dtype
    tensors = {name: tensor.contiguous() for name, tensor in head.named_parameters()}
    # Engines refuse a draft model whose vocabulary is padded otherwise than its target's.
    output = resized(head.pretrained_output, head.target.vocab_size).to(dtype)
    output[head.token_ids] = head.lm_head.weight.detach()
    embeddings = resized(head.embed_tokens, head.target.vocab_size).to(dtype)
    tensors |= {"embed_tokens.weight": embeddings, "lm_head.weight": output}
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _tokenizer_keys(head: DraftModel) -> Settings:
    """Describes the tokenizer. llama.cpp compares a draft model's tokens with its target's, but never splits text."""
    tokenizer = _tokenizer_of(head)
    size = head.target.vocab_size
    tokens = [f"[PAD{token_id}]" for token_id in range(size)]  # as llama.cpp's converter names them
    types = [UNUSED_TOKEN] * size
    for text, token_id in tokenizer.get_vocab().items():
        tokens[token_id] = text
        types[token_id] = CONTROL_TOKEN if token_id in tokenizer.added_tokens_decoder else NORMAL_TOKEN
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": types,
        "merges": [" ".join(pair) for pair in _describe(tokenizer)["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer.encode("")[:1] == [tokenizer.bos_token_id],
    }
    return {f"tokenizer.ggml.{name}": value for name, value in keys.items() if value not in (None, [])}


def _is_gone(name: str) -> bool:
    return Path(name).is_absolute() and not Path(name).exists()


def _tokenizer_of(head: DraftModel) -> Any:
    require(not _is_gone(head.target.name), f"The target is no longer in {head.target.name}. Name it in --model.")
    return AutoTokenizer.from_pretrained(head.target.name, revision=head.target.pinned_commit, trust_remote_code=False)


def _describe(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())
