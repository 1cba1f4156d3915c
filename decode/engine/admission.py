"""Builds requests, and refuses those that could never run, so that nothing fails once decoding has begun."""

from collections.abc import Sequence

from decode.core.host_memory import host_memory
from decode.core.prediction import Prediction
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.tree import MAX_DEPTH
from decode.drafters.base import Drafter
from decode.grammar.matcher import GrammarMatcher
from decode.grammar.value_lookup import ValueLookup
from decode.model.target import Target
from spec_common.errors import InputError, require


class DraftTooLong(InputError):
    """Refuses one request, and not the batch that it came in."""


class Admission:
    """Knows an engine's limits. It changes nothing, so any thread may call it."""

    def __init__(self, target: Target, drafter: Drafter, max_seq_len: int, cache_tokens: int) -> None:
        self.target = target
        self.drafter = drafter
        self.max_seq_len = max_seq_len
        self._cache_tokens = cache_tokens
        self._memory_limit = host_memory().limited_by if target.device.type == "cpu" else None

    @property
    def context(self) -> int:
        """Returns the most tokens that a prompt and its reply may have together."""
        cache_limit = self._cache_tokens - self.drafter.num_lookahead_slots
        return min(self.max_seq_len, cache_limit) - len(self.target.prompt_suffix)

    def request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        source = self.target.source
        suffix = self.target.prompt_suffix
        source.check_prompt(prompt, self.max_seq_len - len(suffix))
        params.check(source.config.vocab_size)
        num_draft_tokens = len(params.draft_tokens or ())
        if num_draft_tokens > self.drafter.max_request_draft_tokens:
            raise DraftTooLong(
                f"The draft has {num_draft_tokens} tokens, and this engine takes "
                f"{self.drafter.max_request_draft_tokens}. To take up to {MAX_DEPTH}, use a "
                "UserProvidedDecodingConfig and set its max_draft_len (--drafter external --draft-depth)."
            )
        request = Request([*prompt, *suffix], params, source.tokenizer, self.target.eos_ids, self.max_seq_len)
        request.encoder_len = self.target.encoder_len(prompt)

        needed = request.max_length + self.drafter.num_lookahead_slots
        limit_note = f" The memory of this process is capped by {self._memory_limit}." if self._memory_limit else ""
        require(
            needed <= self._cache_tokens,
            f"The prompt, reply and draft may take {needed} tokens, and the KV cache holds {self._cache_tokens}. "
            f"Lower max_tokens, or give KvCacheConfig more room.{limit_note}",
        )
        require(
            params.prompt_logprobs is None or not request.encoder_len,
            f"The encoder of {source.name} gives a prompt no logprobs. Remove prompt_logprobs.",
        )
        if params.prediction:
            request.prediction = Prediction(self._prediction_tokens(params.prediction))
        if params.guided_decoding:
            require(request.stop_ids, f"{source.name} has no EOS token to end a constrained reply with. Set end_id.")
            grammar = self.target.grammars.compile(params.guided_decoding)
            request.matcher = GrammarMatcher(grammar, request.stop_ids)
            request.value_lookup = ValueLookup(grammar.vocabulary, prompt)
        return request

    def _prediction_tokens(self, prediction: str | Sequence[int]) -> Sequence[int]:
        if not isinstance(prediction, str):
            return prediction
        text = prediction.encode(errors="replace").decode()  # A lone surrogate is only a wrong guess.
        tokens = self.target.source.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [token for token in tokens if token < self.target.vocab_size]
