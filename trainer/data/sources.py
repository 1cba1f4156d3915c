"""Streams the rows of a recipe's files and Hub data sets. Only one row is in memory at a time."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from decode.model.checkpoint import ModelCheckpoint
from spec_common.console import log, log_counts
from spec_common.data.bad_rows import bad_row_error, describe_bad_row, describe_skipped, error_context
from spec_common.data.readers import LogFn, Row, SkippedRowError, table_rows
from spec_common.data.row_formats import Chat, Content, Tokens, parse_row
from spec_common.data.rows import rows_of_files, select_field
from spec_common.data.template_kwargs import TemplateKwargsCounter
from spec_common.errors import InputError, first_line, require
from trainer.config.data_config import SourceConfig
from trainer.config.first_rows import is_hub_name, local_files, log_nothing, recorded_rows
from trainer.config.schema import Recipe
from trainer.data.chat_samples import format_of, is_learnt
from trainer.data.history import without_given_replies
from trainer.data.logged_turns import LoggedTurns
from trainer.data.split import Prompts, QuestionSampler, before_shared_turns, questions_in

CANDIDATES_PER_QUESTION = 8  # More are sampled than validation needs, since some may be too long.
MAX_LOGGED_BAD_ROWS = 3
MAX_CATEGORY_CHARACTERS = 64


class Source:
    """Reads one entry of `data.mix`, and remembers which of its rows are bad or hold no chat."""

    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        self.recorded = recorded_rows(config)
        self.files = None if self.recorded or is_hub_name(config.path) else local_files(config, log.print)
        self.num_good_rows = 0
        self.bad_rows: set[int] = set()
        self.skipped_rows: set[int] = set()

    def rows(self, log_note: LogFn = log_nothing) -> Iterator[Row]:
        config = self.config
        if self.recorded:
            return self.recorded.rows(log_note)
        if self.files is None:
            return islice(select_field(table_rows(config.path, self._hub_rows()), config.field), config.rows)
        return islice(rows_of_files(self.files, log_note, config.field), config.rows)

    def _hub_rows(self) -> Iterable[Any]:
        config = self.config
        try:
            from datasets import load_dataset  # It is slow to import, and local files do not need it.

            yield from load_dataset(config.path, config.subset, split=config.split, streaming=bool(config.rows))
        except ImportError as error:
            raise InputError(f"A Hub data set such as {config.path} needs `pip install datasets`.") from error
        except Exception as error:  # datasets passes on the errors of Arrow, pandas and the Hub client.
            raise InputError(
                f"Cannot read {config.path} as a file or from the Hub: {first_line(error.__cause__ or error)} "
                "Check its name, subset and split, and the network; if it is gated, run `hf auth login`."
            ) from error


class UserData:
    """Checks every row before any long work begins. Each iteration then yields the same sample, in file order."""

    def __init__(self, recipe: Recipe, model: ModelCheckpoint) -> None:
        self.data = recipe.data
        self.seed = recipe.seed
        self.model = model
        self.sources = [Source(config) for config in self.data.sources]
        self.has_chats = False
        self.has_texts_or_tokens = False
        self.has_replies = False
        self.has_follow_ups = False
        self.template_kwargs = TemplateKwargsCounter()
        self.notes: Counter[str] = Counter()
        self.logged_turns = LoggedTurns()
        sampler = QuestionSampler(recipe.seed, CANDIDATES_PER_QUESTION * recipe.validation.prompts)
        for source in self.sources:
            self._scan(source, sampler)
        self.notes["replies that later requests repeat, which are learnt once"] = self.logged_turns.num_repeated
        log_counts(self.notes)
        require(
            self.data.replies == "target" or self.has_replies or self.has_texts_or_tokens,
            "data.replies is 'data', but the data has no assistant turns. Set it to 'target'.",
        )
        self.counts = [source.num_good_rows for source in self.sources]
        # These are the candidates to hold out, in order. They depend on all rows, and not only on a sample of them.
        self.questions = before_shared_turns(sampler.questions(), map(Prompts(model).keys, self))
        self.counts = _rows_per_source(self.sources, self.data.chats)
        self._report_counts()

    def limit_to(self, chats: int) -> None:
        """Samples this many rows from now on, in place of data.chats."""
        self.counts = _rows_per_source(self.sources, chats)

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[Content]:
        generator = random.Random(self.seed)
        for source, num_wanted in zip(self.sources, self.counts, strict=True):
            left_out = source.bad_rows | source.skipped_rows
            good_rows = (row for number, row in enumerate(source.rows()) if number not in left_out)
            # Taking each row with probability wanted / remaining gives exactly as many as are wanted (Algorithm S).
            for num_remaining, row in zip(range(source.num_good_rows, 0, -1), good_rows, strict=False):
                if generator.random() * num_remaining < num_wanted:
                    num_wanted -= 1
                    with error_context(row.place, "The file has changed since it was checked. Start again."):
                        content, _ = parse_row(row.read())
                    yield self.logged_turns.without_repeats(content) if isinstance(content, Chat) else content
            require(not num_wanted, f"{source.config.path} has lost rows since it was checked. Start again.")

    def _report_counts(self) -> None:
        for source, count in zip(self.sources, self.counts, strict=True):
            path = source.config.path
            require(count, f"No row of {path} would be sampled. Raise its weight, or data.chats.")
            if count < source.num_good_rows:
                reason = "data.chats and the weights" if source.config.weight else "data.chats"
                log.print(f"Sampling {count:,} of the {source.num_good_rows:,} rows in {path}, because of {reason}.")

    def _scan(self, source: Source, sampler: QuestionSampler) -> None:
        """Checks and counts every row of `source`, and offers its prompt to `sampler`."""
        prompts = Prompts(self.model)
        unused_fields: set[str] = set()
        skipped: Counter[str] = Counter()
        if source.recorded:
            source.recorded.recording.check_tokenizer(self.model.name, self.model.spec.tokenizer_hash)
        rows = source.rows(log.print)
        for number, row in enumerate(rows):
            try:
                content, category = self._read(row, unused_fields)
            except SkippedRowError as reason:
                source.skipped_rows.add(number)
                skipped[str(reason)] += 1
                continue
            except InputError as error:
                if not self.data.skip_bad_rows:
                    raise bad_row_error(row, error, source.num_good_rows, rows, self._read) from None
                if len(source.bad_rows) < MAX_LOGGED_BAD_ROWS:
                    log.print(f"{describe_bad_row(row, error)} It is skipped.")
                source.bad_rows.add(number)
                self.notes[f"bad rows skipped in {source.config.path}"] += 1
                continue
            source.num_good_rows += 1
            self._count(content)
            # The category becomes part of a chart's name.
            category = re.sub(r"[^\w-]+", "_", category or "")[:MAX_CATEGORY_CHARACTERS]
            question = prompts.opening(content, category or "held-out")
            if question:
                turns = questions_in(content, question.category)
                if source.recorded and isinstance(content, Tokens):
                    turns = prompts.as_served(content, question.category, self.data.max_length)
                sampler.add(question, turns)
        if unused_fields:
            log.print(f"Not reading these fields of {source.config.path}: {', '.join(sorted(unused_fields))[:400]}")
        path = source.config.path
        require(source.num_good_rows, f"{describe_skipped(skipped)}{path} has no rows to learn from. Check the file.")
        self.notes.update({f"skipped {reason}": count for reason, count in skipped.items()})

    def _read(self, row: Row, unused_fields: set[str] | None = None) -> tuple[Content, str | None]:
        """Returns a row's content and category, after checking that the target can take it."""
        content, category = parse_row(row.read(), unused_fields)
        if isinstance(content, Tokens):
            content.check(self.model.spec.vocab_size, self.model.name)
        if isinstance(content, Chat):
            format_of(self.model, content).text(content.messages, content.tools, add_generation_prompt=False)
        return content, category

    def _count(self, content: Content) -> None:
        if not isinstance(content, Chat):
            self.has_texts_or_tokens = True
            return
        replies = [message for message in content.messages if message["role"] == "assistant"]
        self.has_chats = True
        self.notes.update(content.notes)
        self.logged_turns.add(content)
        self.has_replies |= bool(replies)
        asked = without_given_replies(content) if self.data.history == "target" else content
        self.has_follow_ups |= bool(asked.follow_ups)
        for reply in replies:
            if not is_learnt(reply):
                self.notes["replies with a weight of 0, which are context only"] += 1
            elif reply.get("weight", 1) not in (1, "1"):
                self.notes["replies with a weight other than 0 or 1, which counts as 1"] += 1
        chat_format = format_of(self.model, content)
        self.template_kwargs.add(chat_format.template_kwargs)
        for kind in sorted(chat_format.omissions(content.messages, content.tools)):
            self.notes[f"chats with {kind} that the template leaves out"] += 1


def _rows_per_source(sources: Sequence[Source], max_rows: int | None) -> list[int]:
    """Returns counts in proportion to the weights, as large as they can be without repeating a row."""
    weights = [source.config.weight or source.num_good_rows for source in sources]
    scale = min(source.num_good_rows / weight for source, weight in zip(sources, weights, strict=True))
    if max_rows:
        scale = min(scale, max_rows / sum(weights))
    return [min(source.num_good_rows, round(scale * weight)) for source, weight in zip(sources, weights, strict=True)]
