"""Drafts with a smaller model that has the same tokenizer, and verifies by classic rejection sampling."""

from argparse import ArgumentParser

from decode import LLM, DraftTargetDecodingConfig, RejectionSampling, SamplingParams

parser = ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

config = DraftTargetDecodingConfig(speculative_model=args.draft_model, max_draft_len=4)
llm = LLM(args.model, speculative_config=config, acceptance=RejectionSampling())
result = llm.generate("To brew a good pot of tea, first", SamplingParams(max_tokens=48, temperature=0.7, seed=1))
print(f"{result.outputs[0].text}\n[{result.avg_decoded_tokens_per_iter:.2f} tokens per step]")
