"""Lists the public names of `decode`."""

from decode.core.sampling_params import SamplingParams
from decode.drafters.head.configs import (
    DFlashDecodingConfig,
    DSparkDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    HeadDecodingConfig,
    MedusaDecodingConfig,
    MTPDecodingConfig,
)
from decode.drafters.lm.draft_model import DraftTargetDecodingConfig
from decode.drafters.lm.layer_skip import SelfSpeculativeDecodingConfig
from decode.drafters.model_free.lookahead import LookaheadDecodingConfig
from decode.drafters.model_free.ngram import NGramDecodingConfig
from decode.drafters.model_free.rest import RESTDecodingConfig
from decode.drafters.model_free.suffix_automaton import SuffixAutomatonDecodingConfig
from decode.drafters.model_free.token_recycling import TokenRecyclingDecodingConfig
from decode.drafters.user_provided import UserProvidedDecodingConfig
from decode.engine.cuda_graphs import CudaGraphConfig
from decode.engine.outputs import CompletionOutput, RequestOutput
from decode.grammar.params import GuidedDecodingParams
from decode.kv_cache.cache import KvCacheConfig
from decode.llm import LLM
from decode.verify.rejection import RejectionSampling
from decode.verify.relaxed import RelaxedAcceptance
from decode.verify.typical import TypicalAcceptance
from spec_common.errors import InputError

__all__ = [
    "LLM",
    "CompletionOutput",
    "CudaGraphConfig",
    "DFlashDecodingConfig",
    "DSparkDecodingConfig",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "GuidedDecodingParams",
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
