"""Hands the engine a guess at the reply, such as an earlier answer. A wrong guess costs only time."""

from argparse import ArgumentParser

from decode import LLM, SamplingParams, UserProvidedDecodingConfig

parser = ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

llm = LLM(args.model, speculative_config=UserProvidedDecodingConfig(max_draft_len=16), adaptive_draft=False)
prompt = "The planets, in order from the sun, are"
earlier = llm.generate(prompt, SamplingParams(max_tokens=16)).outputs[0].token_ids

# The second draft is too long. Only its request is refused.
params = [SamplingParams(max_tokens=24, draft_tokens=draft) for draft in (earlier, [0] * 17)]
result, refused = llm.generate([prompt] * 2, params)
print(f"Refused: {refused.error}")
print(f"{result.outputs[0].text}\n[{result.avg_decoded_tokens_per_iter:.2f} tokens per step]")
