"""The public names of `decode`."""

from decode.cache import KvCacheConfig
from decode.drafters.automaton import SuffixAutomatonDecodingConfig
from decode.drafters.draft_model import DraftTargetDecodingConfig
from decode.drafters.external import UserProvidedDecodingConfig
from decode.drafters.head_configs import (
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    HeadDecodingConfig,
    MedusaDecodingConfig,
    MTPDecodingConfig,
)
from decode.drafters.lookahead import LookaheadDecodingConfig
from decode.drafters.ngram import NGramDecodingConfig
from decode.drafters.recycling import TokenRecyclingDecodingConfig
from decode.drafters.rest import RESTDecodingConfig
from decode.drafters.self_speculative import SelfSpeculativeDecodingConfig
from decode.graphs import CudaGraphConfig
from decode.llm import LLM
from decode.outputs import CompletionOutput, RequestOutput
from decode.params import SamplingParams
from decode.rules.rejection import RejectionSampling
from decode.rules.relaxed import RelaxedAcceptance
from decode.rules.typical import TypicalAcceptance
from spec_common.errors import InputError

__all__ = [
    "LLM",
    "CompletionOutput",
    "CudaGraphConfig",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "HeadDecodingConfig",
    "InputError",
    "KvCacheConfig",
    "LookaheadDecodingConfig",
    "MTPDecodingConfig",
    "MedusaDecodingConfig",
    "NGramDecodingConfig",
    "RESTDecodingConfig",
    "RejectionSampling",
    "RelaxedAcceptance",
    "RequestOutput",
    "SamplingParams",
    "SelfSpeculativeDecodingConfig",
    "SuffixAutomatonDecodingConfig",
    "TokenRecyclingDecodingConfig",
    "TypicalAcceptance",
    "UserProvidedDecodingConfig",
]
