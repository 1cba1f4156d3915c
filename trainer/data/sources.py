"""A recipe's files and Hub data sets as one stream. No more than a row is ever in memory."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from decode.model.checkpoint import ModelCheckpoint
from spec_common.console import log
from spec_common.data.bad_rows import SKIP, advice_for_first_row
from spec_common.data.readers import LogFn, Row, find_files, read_rows, table_rows
from spec_common.data.row_formats import COLUMNS, Chat, Content, Tokens, at, parse_row
from spec_common.errors import InputError, first_line, require
from trainer.config.first_rows import is_hub_name
from trainer.config.schema import Recipe, SourceConfig
from trainer.data.chat_samples import is_learnt
from trainer.data.split import Lottery, Prompts
from trainer.data.tokenize import log_counts

SPARE_QUESTIONS = 8  # times as many are kept as validation needs, since some may be too long


class Source:
    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        on_the_hub = is_hub_name(config.path)
        self.files = None if on_the_hub else find_files(config.path, log.print)
        require(
            on_the_hub or (config.subset, config.split) == (None, "train"),
            f"A subset and a split choose within a Hub data set, and {config.path} is local. Remove them.",
        )
        self.good_rows = 0
        self.bad_rows: set[int] = set()

    def rows(self, say: LogFn = lambda _: None) -> Iterator[Row]:
        if self.files is None:
            return islice(table_rows(self.config.path, self._from_the_hub()), self.config.rows)
        return islice((row for file in self.files for row in read_rows(file, COLUMNS, say)), self.config.rows)

    def _from_the_hub(self) -> Iterable[Any]:
        config = self.config
        try:
            from datasets import load_dataset  # slow to import, and local files need none

            yield from load_dataset(config.path, config.subset, split=config.split, streaming=bool(config.rows))
        except ImportError as error:
            raise InputError(f"A Hub data set such as {config.path} needs `pip install datasets`.") from error
        except Exception as error:  # datasets passes on the errors of Arrow, pandas and the Hub client
            raise InputError(
                f"Cannot read {config.path} as a file or from the Hub: {first_line(error.__cause__ or error)} "
                "Check its name, subset and split, and the network; if it is gated, run `hf auth login`."
            ) from error


class UserData:
    """Every row is checked before any long work. The drawn ones then come in the order of their files, each time."""

    def __init__(self, recipe: Recipe, model: ModelCheckpoint) -> None:
        self.data, self.seed, self.model = recipe.data, recipe.seed, model
        self.sources = list(map(Source, self.data.sources))
        self.has_chats = self.has_others = self.has_replies = False
        self.follow_ups = self.most_follow_ups = 0
        self.notes: Counter[str] = Counter()
        lottery = Lottery(recipe.seed, SPARE_QUESTIONS * recipe.validation.prompts)
        for source in self.sources:
            self._survey(source, lottery)
        log_counts(self.notes)
        require(
            self.data.replies == "target" or self.has_replies or self.has_others,
            "data.replies is 'data', but the data has no assistant turns. Set it to 'target'.",
        )
        self.questions = [lottery.drawn[ticket] for ticket in sorted(lottery.drawn)]  # to hold out, in that order
        self.counts = _shares(self.sources, self.data.chats)
        for source, count in zip(self.sources, self.counts, strict=True):
            require(count, f"No row of {source.config.path} would be drawn. Raise its weight, or data.chats.")
            if count < source.good_rows:
                why = "data.chats" + " and the weights" * bool(source.config.weight)
                log.print(f"Drawing {count:,} of the {source.good_rows:,} rows in {source.config.path}, by {why}.")

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[Content]:
        generator = random.Random(self.seed)
        for source, wanted in zip(self.sources, self.counts, strict=True):
            good = (row for number, row in enumerate(source.rows()) if number not in source.bad_rows)
            # Each row is taken with the chance that leaves exactly as many as are wanted (Knuth's Algorithm S).
            for left, row in zip(range(source.good_rows, 0, -1), good, strict=False):
                if generator.random() * left < wanted:
                    wanted -= 1
                    with at(row.place, "The file has changed since it was checked. Start again."):
                        content, _ = parse_row(row.read())
                    yield content
            require(not wanted, f"{source.config.path} has lost rows since it was checked. Start again.")

    def _survey(self, source: Source, lottery: Lottery) -> None:
        prompts, unread = Prompts(self.model), set[str]()
        rows = source.rows(log.print)
        for number, row in enumerate(rows):
            try:
                content, category = self._read(row, unread)
            except InputError as error:
                fault = f"{row.place}: {str(error).rstrip('.')}."
                if not self.data.skip_bad_rows:
                    advice = SKIP if source.good_rows else advice_for_first_row(rows, self._read)
                    raise InputError(f"{fault} {advice}") from None
                if len(source.bad_rows) < 3:
                    log.print(f"{fault} It is skipped.")
                source.bad_rows.add(number)
                self.notes[f"bad rows skipped in {source.config.path}"] += 1
                continue
            source.good_rows += 1
            self._count(content)
            name = re.sub(r"[^\w-]+", "_", category or "")[:64]  # it becomes part of a chart's name
            if question := prompts.opening(content, name or "held-out"):
                lottery.enter(question)
        if unread:
            log.print(f"Not reading these fields of {source.config.path}: {', '.join(sorted(unread))[:400]}")
        require(source.good_rows, f"{source.config.path} has no rows to learn from. Check the file.")

    def _read(self, row: Row, unread: set[str] | None = None) -> tuple[Content, str | None]:
        """Returns a row's content and category, after checking that the target can take it."""
        content, category = parse_row(row.read(), unread)
        if isinstance(content, Tokens):
            content.check(self.model.spec.vocab_size, self.model.name)
        if isinstance(content, Chat):
            self.model.chat.text(content.messages, content.tools, add_generation_prompt=False)
        return content, category

    def _count(self, content: Content) -> None:
        if not isinstance(content, Chat):
            self.has_others = True
            return
        replies = [message for message in content.messages if message["role"] == "assistant"]
        self.has_chats = True
        self.has_replies |= bool(replies)
        self.follow_ups += len(content.follow_ups)
        self.most_follow_ups = max(self.most_follow_ups, len(content.follow_ups))
        for reply in replies:
            if not is_learnt(reply):
                self.notes["replies with a weight of 0, which are context only"] += 1
            elif reply.get("weight", 1) not in (1, "1"):
                self.notes["replies with a weight other than 0 or 1, which counts as 1"] += 1
        for kind in sorted(self.model.chat.omissions(content.messages, content.tools)):
            self.notes[f"chats with {kind} that the template leaves out"] += 1


def _shares(sources: Sequence[Source], most: int | None) -> list[int]:
    """As many rows as the weights allow without repeating any."""
    weights = [source.config.weight or source.good_rows for source in sources]
    scale = min(source.good_rows / weight for source, weight in zip(sources, weights, strict=True))
    scale = min(scale, most / sum(weights)) if most else scale
    return [min(source.good_rows, round(scale * weight)) for source, weight in zip(sources, weights, strict=True)]
