"""`python -m trainer data`: what training will see.

Writing replies takes as long as training, so the data's own stand in for the target's. The template and the mask
are the same for both. The target writes only the replies that a chat still waits for.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.text import Text

from decode.core.hardware import first_gpus
from decode.core.sampling_params import SamplingParams
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loader import load_target
from decode.model.target import Target
from spec_common.console import log, out, printable
from spec_common.data.row_formats import Chat, Content
from spec_common.errors import InputError
from trainer.config.schema import Recipe
from trainer.data import chat_samples
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.prepare import Preparation
from trainer.data.shards import Sample
from trainer.data.sources import UserData
from trainer.data.split import HELD_OUT, Prompts, hold_out
from trainer.data.tokenize import encoded, log_counts
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

SHOWN, SHOWN_TOKENS, WRITTEN_AT_ONCE = 3, 400, 64


def show(recipe: Recipe, as_json: bool) -> None:
    preview, data = Preview(recipe), recipe.data
    prompts, asked = Prompts(preview.source), set[str]()
    contents = UserData(recipe, preview.source) if data.sources else preview.invented(data.chats if as_json else SHOWN)
    if isinstance(contents, UserData) and data.replies == "target" and contents.has_replies:
        log.print("The data's replies stand in for those that the target will write. data.replies data keeps them.")
    if data.sources or as_json:
        openings = contents.questions if isinstance(contents, UserData) else map(prompts.opening, contents)
        try:
            asked = prompts.gists(hold_out(openings, preview.source, recipe))
        except InputError as error:  # its samples are worth a look all the same
            log.print(f"`fit` will refuse this: {error}")

    def is_shown(content: Content) -> bool:
        if objection := prompts.objection(content, asked):
            preview.left_out[objection] += 1
        return not objection or (as_json and objection == HELD_OUT)

    lengths, labels = Counter[int](), Counter[int]()
    for content, sample in preview.samples(filter(is_shown, contents), sys.maxsize if as_json else SHOWN):
        if as_json:
            row = {"input_ids": sample.tokens.tolist(), "loss_mask": sample.supervised.int().tolist()}
            is_held_out = bool(prompts.objection(content, asked))
            print(json.dumps(row | {"held_out": is_held_out}))
            if is_held_out:
                continue
        elif lengths.total() < SHOWN:
            out.print(f"Sample {lengths.total() + 1}. What is learnt stands in colour, between [[ and ]].")
            out.print(_coloured(sample, preview.source), "", sep="\n")
        lengths[len(sample.tokens)] += 1
        labels[int(sample.supervised.sum())] += 1
    report = log if as_json else out
    rows = len(contents) if data.sources else data.chats
    report.print(f"{rows:,} rows, of which {recipe.validation.prompts} different prompts are to be held out")
    for what, counts in (("Tokens", lengths), ("Tokens learnt", labels)) if lengths else ():
        report.print(f"{what} in {counts.total():,} samples: {_spread(counts)}")
    log_counts(preview.left_out)


class Preview:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, target = recipe, recipe.target
        self.source = ModelCheckpoint(
            target.model, target.dtype, target.adapter, first_gpus(target.gpus, "target.gpus")
        )
        self.max_length = min(recipe.data.max_length, self.source.max_positions)
        self.left_out: Counter[str] = Counter()

    @cached_property
    def target(self) -> Target:
        return load_target(self.source)

    def invented(self, count: int | None) -> list[Chat]:
        chat_samples.user_turn_start(self.source)
        with TemporaryDirectory() as folder:
            preparation = Preparation(self.recipe, HiddenStateSource(self.target, []), RunDir(Path(folder)), Ranks())
            return preparation.invent_chats(count)

    def samples(self, contents: Iterable[Content], most_written: int) -> Iterator[tuple[Content, Sample]]:
        stream = iter(contents)
        encode = partial(encoded, self.source, self.source.eos_ids, self.max_length, self.left_out)
        while group := list(islice(stream, WRITTEN_AT_ONCE)):
            unanswered = {n: chat for n, chat in enumerate(group) if isinstance(chat, Chat) and self._is_open(chat)}
            chosen = dict(islice(unanswered.items(), most_written))
            most_written -= len(chosen)
            waiting = len(unanswered) - len(chosen)
            self.left_out["chats that wait for the target's reply, and are not counted"] += waiting
            written = self._written(chosen)
            for n, content in enumerate(group):
                given = _up_to_last_reply(unanswered[n]) if n in unanswered else content
                samples = [] if given is None else list(encode(given))
                yield from ((content, sample) for sample in samples + written.get(n, []))

    def _is_open(self, chat: Chat) -> bool:
        return self.recipe.data.replies == "target" and chat_samples.awaits_reply(chat)

    def _written(self, chats: dict[int, Chat]) -> dict[int, list[Sample]]:
        """Has the target answer each chat and its follow-ups. As in `fit`, each reply is a sample of its own."""
        data = self.recipe.data
        samples: dict[int, list[Sample]] = {n: [] for n in chats}
        while chats:
            prompts = {n: self.source.chat.ids(chat.messages, chat.tools) for n, chat in chats.items()}
            fitting = {n: prompt for n, prompt in prompts.items() if len(prompt) < self.max_length}
            self.left_out["turns past data.max_length dropped"] += len(prompts) - len(fitting)
            engine = Engine(self.target, None, EngineConfig(max_batch_size=len(chats), max_seq_len=self.max_length))
            params = SamplingParams(data.max_reply_tokens, data.temperature, seed=self.recipe.seed)
            requests = {n: engine.request(prompt, params) for n, prompt in fitting.items()}
            list(engine.complete(requests.values()))
            for n, request in requests.items():
                supervised = [False] * request.prompt_length + [True] * len(request.reply)
                samples[n].append(Sample.of(request.tokens, supervised))
            chats = {
                n: chat_samples.followed_up(chats[n], one.text) for n, one in requests.items() if chats[n].follow_ups
            }
        return samples


def _up_to_last_reply(chat: Chat) -> Chat | None:
    """Returns the part of a chat that has the data's own replies to learn, if there is one."""
    for end in range(len(chat.messages), 0, -1):
        message = chat.messages[end - 1]
        if message["role"] == "assistant" and chat_samples.is_learnt(message):
            return replace(chat, messages=chat.messages[:end])
    return None


def _coloured(sample: Sample, source: ModelCheckpoint) -> Text:
    text, pairs = Text(), list(zip(sample.tokens.tolist(), sample.supervised.tolist(), strict=True))
    for learnt, run in groupby(pairs[:SHOWN_TOKENS], key=lambda pair: pair[1]):
        words = printable(source.tokenizer.decode([token for token, _ in run]))
        text.append(f"[[{words}]]" if learnt else words, "green" if learnt else "dim")
    return text.append(f" ... and {len(pairs) - SHOWN_TOKENS:,} more tokens" * (len(pairs) > SHOWN_TOKENS))


def _spread(counts: Counter[int]) -> str:
    values = sorted(counts)
    below = list(accumulate(counts[value] for value in values))
    median, most = (next(v for v, n in zip(values, below, strict=True) if n >= q * below[-1]) for q in (0.5, 0.95))
    total = sum(value * count for value, count in counts.items())
    return f"{total:,} in all; least {values[0]:,}, median {median:,}, 95% up to {most:,}, most {values[-1]:,}"
