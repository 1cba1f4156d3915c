"""Drafts by REST (retrieval-based speculative decoding): it copies what followed the request's last tokens in a corpus.

It finds the longest suffix of the request in the datastore. Up to MAX_MATCHES of that suffix's occurrences then vote
(see match_voting.py), each with the suffix's length and a weight of 1.
"""

from pathlib import Path

from pydantic import SkipValidation

from decode.core.request import Request
from decode.drafters.base import Drafter
from decode.drafters.host import Draft, HostDrafter
from decode.drafters.model_free.datastore import Datastore
from decode.drafters.model_free.match_voting import Match, vote
from decode.drafters.model_free.tree_size import SizedTreeConfig
from heads import TargetSpec
from spec_common.typed_config import config

MAX_MATCHES = 128  # This many are enough to rank the likely branches.
MISS_WEIGHT = 16.0  # It is high because a match in another text predicts less than one in the request's own.


class RESTDrafter(HostDrafter[None]):
    label = "datastore"

    def __init__(self, datastore: Datastore, depth: int, tokens: int) -> None:
        super().__init__(depth, tokens)
        self.datastore = datastore

    def start(self, request: Request) -> None:
        return None

    def draft(self, request: Request, state: None) -> Draft:
        length, continuations = self.datastore.search(request.tokens, self.shape.depth, MAX_MATCHES)
        return vote([Match(tokens, length) for tokens in continuations], self.shape.tokens, MISS_WEIGHT)


@config(kw_only=True)
class RESTDecodingConfig(SizedTreeConfig):
    """Configures drafting from a datastore."""

    datastore: SkipValidation[str | Path]  # a folder that `headstart datastore` wrote

    def build(self, target: TargetSpec) -> Drafter:
        return RESTDrafter(Datastore.load(self.datastore, target), *self.depth_and_tokens())
