"""Runs the `data` command, which shows the samples as training will see them.

Generating replies takes as long as training, so the data's own replies are shown in place of the target's. The
template and the loss mask are the same for both. The target generates only the replies that a chat lacks.
"""

import json
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from rich.text import Text

from decode.core.hardware import first_gpus
from decode.core.sampling_params import SamplingParams
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.target import Target
from spec_common.console import log, log_counts, out, printable
from spec_common.data.row_formats import Chat, Content
from spec_common.errors import InputError
from trainer.config.schema import Recipe
from trainer.data import chat_samples
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.history import join_turns
from trainer.data.prepare import SHARD_CHATS, Preparation
from trainer.data.shards import Sample
from trainer.data.sources import UserData
from trainer.data.split import HELD_OUT, Prompts, hold_out
from trainer.data.tokenize import tokenize_row
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

NUM_SHOWN_SAMPLES = 3
MAX_SHOWN_TOKENS = 400
GENERATION_BATCH_SIZE = 64


def show(recipe: Recipe, as_json: bool) -> None:
    """Prints the first samples, or all of them as JSON lines, and then statistics of the training samples."""
    data = recipe.data
    preview = Preview(recipe)
    prompts = Prompts(preview.source)
    contents = _contents(preview, as_json)
    held_out_keys = _held_out_keys(contents, prompts, preview) if data.sources or as_json else set()

    def is_shown(content: Content) -> bool:
        reason = prompts.exclusion_reason(content, held_out_keys)
        if reason:
            preview.left_out[reason] += 1
        return not reason or (as_json and reason == HELD_OUT)

    # Each maps a number of tokens to the number of samples that have it.
    lengths: Counter[int] = Counter()
    supervised_lengths: Counter[int] = Counter()
    max_generated = sys.maxsize if as_json else NUM_SHOWN_SAMPLES
    for content, sample in preview.samples(filter(is_shown, contents), max_generated):
        if as_json:
            is_held_out = bool(prompts.exclusion_reason(content, held_out_keys))
            _print_json(sample, is_held_out)
            if is_held_out:
                continue
        elif lengths.total() < NUM_SHOWN_SAMPLES:
            out.print(
                f"Sample {lengths.total() + 1}. The tokens that the head learns are in colour, between [[ and ]]."
            )
            out.print(_coloured(sample, preview.source), "", sep="\n")
        lengths[len(sample.tokens)] += 1
        supervised_lengths[int(sample.supervised.sum())] += 1

    console = log if as_json else out
    num_rows = len(contents) if data.sources else data.chats or len(contents)
    console.print(f"{num_rows:,} rows, of which {recipe.validation.prompts} different prompts are to be held out")
    if lengths:
        console.print(f"Tokens in {lengths.total():,} samples: {_describe_lengths(lengths)}")
        console.print(f"Tokens learnt in {lengths.total():,} samples: {_describe_lengths(supervised_lengths)}")
    log_counts(preview.left_out)


def _contents(preview: "Preview", as_json: bool) -> UserData | list[Chat]:
    """Returns the user's data or, if the recipe names none, chats whose prompts the target generates."""
    data = preview.recipe.data
    if not data.sources:
        return preview.synthetic_chats(data.chats if as_json else NUM_SHOWN_SAMPLES)
    contents = UserData(preview.recipe, preview.source)
    if data.replies == "target" and contents.has_replies:
        log.print(
            "The data's own replies are shown here, but `fit` will have the target generate new ones. "
            "To train on these, set data.replies to data."
        )
    return contents


def _held_out_keys(contents: UserData | list[Chat], prompts: Prompts, preview: "Preview") -> set[str]:
    """Returns the keys of the prompts that `fit` will hold out for validation."""
    openings = contents.questions if isinstance(contents, UserData) else map(prompts.opening, contents)
    try:
        return prompts.normalised_prompts(hold_out(openings, preview.source, preview.recipe))
    except InputError as error:  # The samples are still worth showing.
        log.print(f"`fit` will refuse this: {error}")
        return set()


def _print_json(sample: Sample, is_held_out: bool) -> None:
    row = {"input_ids": sample.tokens.tolist(), "loss_mask": sample.supervised.int().tolist(), "held_out": is_held_out}
    print(json.dumps(row))


class Preview:
    """Turns rows into samples as `fit` does. It loads the target's weights only if it has to generate."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        target = recipe.target
        # One process cannot run tensor parallelism, so it takes as many GPUs, if it has them, for the layers in turn.
        gpus = max(target.gpus, min(target.tensor_parallel, torch.cuda.device_count()))
        devices = first_gpus(gpus, "target.gpus")
        self.source = ModelCheckpoint(target.model, target.dtype, target.adapter, devices, revision=target.revision)
        self.source.chat = self.source.chat.with_template_kwargs(recipe.data.chat_template_kwargs)
        self.max_length = min(recipe.data.max_length, self.source.max_positions)
        self.left_out: Counter[str] = Counter()

    @cached_property
    def target(self) -> Target:
        return load_target(self.source)

    def synthetic_chats(self, count: int | None) -> list[Chat]:
        """Has the target generate the prompts of `count` chats."""
        chat_samples.user_turn_start(self.source)  # This refuses an unsuitable template before the weights load.
        with TemporaryDirectory() as folder:
            preparation = Preparation(self.recipe, HiddenStateSource(self.target, []), RunDir(Path(folder)), Ranks())
            return [chat for chat, _ in preparation.generate_chats(count or SHARD_CHATS)]

    def samples(self, contents: Iterable[Content], max_generated: int) -> Iterator[tuple[Content, Sample]]:
        """Yields each row with each of its samples. The target replies to at most `max_generated` chats."""
        stream = iter(contents)
        encode = partial(tokenize_row, self.source, self.source.eos_ids, self.max_length, self.left_out)
        while group := list(islice(stream, GENERATION_BATCH_SIZE)):
            unanswered = {
                index: content
                for index, content in enumerate(group)
                if isinstance(content, Chat) and self._needs_reply(content)
            }
            chosen = dict(islice(unanswered.items(), max_generated))
            max_generated -= len(chosen)
            num_skipped = len(unanswered) - len(chosen)
            self.left_out["chats that wait for the target's reply, and are not counted"] += num_skipped
            generated = self._generate_replies(chosen)
            for index, content in enumerate(group):
                given = _up_to_last_reply(unanswered[index]) if index in unanswered else content
                samples = [] if given is None else list(encode(given))
                for sample in samples + generated.get(index, []):
                    yield content, sample

    def _needs_reply(self, chat: Chat) -> bool:
        return self.recipe.data.replies == "target" and chat_samples.awaits_reply(chat)

    def _generate_replies(self, chats: dict[int, Chat]) -> dict[int, list[Sample]]:
        """Has the target answer each chat and its follow-ups. The turns share a sample where they would in `fit`."""
        data = self.recipe.data
        samples: dict[int, list[Sample]] = {index: [] for index in chats}
        while chats:
            prompts = {index: chat_samples.next_prompt(self.source, chat) for index, chat in chats.items()}
            fitting = {index: prompt for index, prompt in prompts.items() if len(prompt) < self.max_length}
            self.left_out["turns past data.max_length dropped"] += len(prompts) - len(fitting)
            engine = Engine(self.target, None, EngineConfig(max_batch_size=len(chats), max_seq_len=self.max_length))
            params = SamplingParams(data.max_reply_tokens, data.temperature, seed=self.recipe.seed)
            requests = {index: engine.request(prompt, params) for index, prompt in fitting.items()}
            list(engine.complete(requests.values()))
            continued = {}
            for index, request in requests.items():
                samples[index].append(Sample.with_reply(request.tokens, request.prompt_length))
                if chats[index].follow_ups:
                    continued[index] = chat_samples.followed_up(chats[index], request.text)
            chats = continued
        if data.history == "target":
            return {index: join_turns([sample] for sample in turns) for index, turns in samples.items()}
        return samples


def _up_to_last_reply(chat: Chat) -> Chat | None:
    """Returns the part of a chat that has the data's own replies to learn, if there is one."""
    for end in range(len(chat.messages), 0, -1):
        message = chat.messages[end - 1]
        if message["role"] == "assistant" and chat_samples.is_learnt(message):
            return replace(chat, messages=chat.messages[:end])
    return None


def _coloured(sample: Sample, source: ModelCheckpoint) -> Text:
    """Returns the start of a sample's text, with the supervised tokens marked."""
    text = Text()
    pairs = list(zip(sample.tokens.tolist(), sample.supervised.tolist(), strict=True))
    for is_supervised, run in groupby(pairs[:MAX_SHOWN_TOKENS], key=lambda pair: pair[1]):
        words = printable(source.tokenizer.decode([token for token, _ in run]))
        if is_supervised:
            text.append(f"[[{words}]]", "green")
        else:
            text.append(words, "dim")
    if len(pairs) > MAX_SHOWN_TOKENS:
        text.append(f" ... and {len(pairs) - MAX_SHOWN_TOKENS:,} more tokens")
    return text


def _describe_lengths(counts: Counter[int]) -> str:
    total = sum(length * count for length, count in counts.items())
    return (
        f"{total:,} in all; min {min(counts):,}, median {_quantile(counts, 0.5):,}, "
        f"95% up to {_quantile(counts, 0.95):,}, max {max(counts):,}"
    )


def _quantile(counts: Counter[int], share: float) -> int:
    """Returns the smallest length that at least this share of the samples do not exceed."""
    lengths = sorted(counts)
    cumulative = list(accumulate(counts[length] for length in lengths))
    return lengths[bisect_left(cumulative, share * counts.total())]
