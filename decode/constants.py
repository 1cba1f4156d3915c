"""Choices and defaults that the command line shares with the runtime. This imports only the standard library."""

from pathlib import Path

DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
WEIGHTS = ("bfloat16", "int8")
BUILT_IN_DRAFTERS = "ngram, suffix, lookahead, recycle, self, external, mtp"
DRAFTERS = f"a head, a draft model or a datastore; {BUILT_IN_DRAFTERS}; or several joined by +"
TRANSFORMERS_MODES = "plain, lookup, lookup:N for drafts of N tokens, or an assistant model"
QUESTIONS = Path(__file__).with_name("eval") / "prompts.jsonl"
KEY_VARIABLE = "HEADSTART_API_KEY"
MAX_BODY_BYTES, MAX_QUEUE = 2**21, 256
DRAIN_SECONDS = 25.0  # Kubernetes kills a pod 30 s after its SIGTERM
