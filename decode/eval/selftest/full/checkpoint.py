"""Writes a random model, an untrained head and chats to disk, so that later stages load them as they would a user's."""

import json
import random
from copy import deepcopy
from dataclasses import asdict

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from decode.core import hardware
from decode.eval.selftest.decoding import RandomCheckpoint
from decode.eval.selftest.full.job import Job
from decode.eval.selftest.model_sizes import MODELS
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import TEXT
from heads import build_head
from heads.formats.native import SavedHead
from heads.models.eagle3 import Eagle3Config
from spec_common.atomic_io import write_text

# The start and the end of a message have the ids that Llama's config gives them. The load check needs its own words.
FIRST_WORDS = list(dict.fromkeys(["<unk>", "<s>", "</s>", "user", "assistant", *TEXT.split()]))
TEMPLATE = (
    "{% for message in messages %}<s> {{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant{% endif %}"
)
MAX_SHARD_SIZE = "2GB"  # A shard passes through the host's memory whole.


def write_checkpoint(job: Job) -> None:
    torch.manual_seed(0)
    config = deepcopy(MODELS[job.shapes])
    config.max_position_embeddings = job.sizes.positions
    model = RandomCheckpoint(config, getattr(torch, job.dtype), hardware.default_device()).load_model()
    model.save_pretrained(job.model, max_shard_size=MAX_SHARD_SIZE)
    del model
    words = [f"word{token}" for token in range(len(FIRST_WORDS), config.vocab_size)]
    _tokenizer([*FIRST_WORDS, *words]).save_pretrained(job.model)
    _write_chats(job, words)

    source = ModelCheckpoint(job.model, job.dtype)
    head = build_head(Eagle3Config(draft_vocab_size=config.vocab_size // 4), source.spec)
    SavedHead(head, source.weights_hash, asdict(job.sizes.tree)).save(job.head)


def _tokenizer(words: list[str]) -> PreTrainedTokenizerFast:
    """Returns a tokenizer with a token for each word, so that any reply is encoded again as it was generated."""
    core = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def _write_chats(job: Job, words: list[str]) -> None:
    """Writes chats of two user turns, each of random words."""
    rng = random.Random(0)
    lines = []
    for _ in range(job.sizes.chats):
        turns = [" ".join(rng.choices(words, k=job.sizes.turn_length)) for _ in range(2)]
        lines.append(json.dumps({"turns": turns}) + "\n")
    write_text(job.chats, "".join(lines))
