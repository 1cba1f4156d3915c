"""Headstart's speculative runtime. These names are its public API."""

from decode.cache import KvCacheConfig
from decode.drafters.configs import Eagle3DecodingConfig, HeadDecodingConfig, MTPDecodingConfig
from decode.drafters.ngram import NGramDecodingConfig
from decode.llm import LLM
from decode.outputs import CompletionOutput, RequestOutput
from decode.request import SamplingParams
from heads.errors import InputError

__all__ = [
    "LLM",
    "CompletionOutput",
    "Eagle3DecodingConfig",
    "HeadDecodingConfig",
    "InputError",
    "KvCacheConfig",
    "MTPDecodingConfig",
    "NGramDecodingConfig",
    "RequestOutput",
    "SamplingParams",
]
