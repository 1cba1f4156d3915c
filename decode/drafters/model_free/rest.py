"""Drafts what most often followed the text's end in a corpus: REST, retrieval-based speculative decoding."""

from dataclasses import dataclass
from pathlib import Path

from decode.core.request import Request
from decode.drafters.base import Drafter
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.model_free.datastore import Datastore
from decode.drafters.model_free.match_voting import Match, vote
from decode.drafters.model_free.tree_size import SizedTreeConfig
from heads import TargetSpec

SAMPLES = 128  # of a match's occurrences: enough to rank the branches that have a chance
DOUBT = 16.0  # a match in another text says less than one in the request's own


class RESTDrafter(HostDrafter[None]):
    def __init__(self, datastore: Datastore, depth: int, tokens: int) -> None:
        super().__init__(depth, tokens)
        self.datastore = datastore

    def start(self, request: Request) -> None:
        return None

    def draft(self, request: Request, state: None) -> Draft:
        length, continuations = self.datastore.search(request.tokens, self.shape.depth, SAMPLES)
        return vote([Match(tokens, length) for tokens in continuations], self.shape.tokens, DOUBT)


@dataclass(kw_only=True)
class RESTDecodingConfig(SizedTreeConfig):
    datastore: str | Path  # a folder that `python -m decode datastore` wrote

    def build(self, target: TargetSpec) -> Drafter:
        return RESTDrafter(Datastore.load(self.datastore, target), *self.depth_and_tokens())
