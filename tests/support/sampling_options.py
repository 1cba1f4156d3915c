"""Lists requests that between them use every sampling option."""

from decode import SamplingParams
from tests.support import tiny

# Favoured tokens make the replies repeat themselves, so that the penalties decide.
FEW = dict.fromkeys([0, 5, 8, 20], 6.0)
OPTIONS = [
    {},
    {"logit_bias": FEW, "repetition_penalty": 1.6, "logprobs": 0},
    {"logit_bias": FEW, "presence_penalty": 2, "logprobs": 3},
    {"logit_bias": FEW, "frequency_penalty": 0.7, "temperature": 0.7, "top_k": 6},
    {"repetition_penalty": 0.4, "presence_penalty": -1, "frequency_penalty": 1.5},
    {"logit_bias": {tiny.EOS: 100}, "min_tokens": 7, "logprobs": 20},
    {"min_p": 0.3, "logprobs": 1},
    {"min_p": 0.1, "temperature": 2, "top_k": 40},
    {"temperature": 3},
]
PARAMS = [SamplingParams(14, seed=seed, **options) for seed, options in enumerate(OPTIONS)]
PROMPTS = (tiny.PROMPTS * 2)[: len(PARAMS)]
