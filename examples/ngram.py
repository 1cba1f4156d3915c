"""Drafts from text that has been seen before, which needs no training and suits replies that quote their prompt."""

from argparse import ArgumentParser

from decode import LLM, NGramDecodingConfig, SamplingParams

parser = ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

config = NGramDecodingConfig(max_draft_len=7, is_public_pool=True)
# Without an adaptive draft size, every step drafts, even where that is slower.
llm = LLM(args.model, speculative_config=config, adaptive_draft=False)
prompt = "def area(width, height):\n    return width * height\n\n\ndef perimeter("
# With a public pool, the second request drafts from the first one's reply.
for _ in range(2):
    result = llm.generate(prompt, SamplingParams(max_tokens=32))
    print(f"{result.outputs[0].text}\n[{result.avg_decoded_tokens_per_iter:.2f} tokens per step]")
