"""Replays served requests with a head, to measure its acceptance on them."""

from collections.abc import Sequence
from copy import deepcopy

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.eval.replay import Replay, Step
from heads import Head
from trainer.online.hidden_state_memory import HiddenStateMemory
from trainer.online.pool import ServedRequest


class Judge:
    """Compares heads on the same requests. The target runs only to give their hidden states."""

    def __init__(self, requests: Sequence[ServedRequest], memory: HiddenStateMemory) -> None:
        tokenizer = memory.target.source.tokenizer
        hidden_states = {}
        for served in requests:
            tokens = served.tokens.tolist()
            # The reply's length ends it, whatever ended it when it was served.
            params = SamplingParams(len(served.reply), ignore_eos=True, **served.sampling)
            request = Request(tokens[: served.prompt_length], params, tokenizer, set(), len(tokens))
            request.tokens = tokens
            hidden_states[request] = memory.of(served)
        self.replay = Replay(memory.target, hidden_states, memory.taps)

    def steps(self, head: Head, tree: TreeShape) -> list[Step]:
        return self.replay.steps(HeadDrafter(deepcopy(head), tree))
