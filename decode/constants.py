"""Holds the choices and defaults that the command line shares with the runtime. It imports no library."""

from pathlib import Path

DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
WEIGHTS = ("bfloat16", "int8")
KV_CACHE_DTYPES = ("auto", "bfloat16", "fp8")
BUILT_IN_DRAFTERS = "ngram, suffix, lookahead, recycle, self, external, mtp"
DRAFTERS = f"a head, a draft model or a datastore; {BUILT_IN_DRAFTERS}; or several joined by +"
TRANSFORMERS_MODES = "plain, lookup, lookup:N for drafts of N tokens, or an assistant model"
QUESTIONS = Path(__file__).with_name("eval") / "prompts.jsonl"
SELFTEST_STAGES = ("kernel-tests", "engine-tests", "checkpoint", "basic", "serving", "training")
SELFTEST_MINUTES = 10

# These belong to the server.
KEY_VARIABLE = "HEADSTART_API_KEY"
MAX_BODY_BYTES = 2**21
MAX_QUEUE = 256
MAX_LOGPROB_TOKENS = 2**15
DRAIN_SECONDS = 25.0  # Kubernetes kills a pod 30 s after its SIGTERM.
KV_CACHE_FRACTION = 0.9
SHARED_KV_CACHE_FRACTION = 0.3  # A learner on the same GPU needs its own copy of the target, and room to train.
MAX_RECORD_BYTES = 2**30
LOG_LEVELS = ("debug", "info", "warning", "error")
NO_PARSING = "none"
RESPONSE_TEMPLATES = ("hermes", "hermes_list", "qwen_xml", "llama3", "mistral", "mistral_list", "gpt_oss", NO_PARSING)
