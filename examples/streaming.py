"""Streams one reply while another is generated in the same batch."""

import asyncio
from argparse import ArgumentParser

from decode import LLM, NGramDecodingConfig, SamplingParams

parser = ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()


async def main(llm: LLM) -> None:
    params = SamplingParams(max_tokens=48)
    other = llm.generate_async("The three primary colours are", params)
    async for update in llm.generate_async("A haiku about winter:", params, streaming=True):
        print(update.outputs[0].text_diff, end="", flush=True)
    result = await other.aresult()
    print(f"\n\nMeanwhile:{result.outputs[0].text}\n[{result.avg_decoded_tokens_per_iter:.2f} tokens per step]")


with LLM(args.model, speculative_config=NGramDecodingConfig()) as llm:
    asyncio.run(main(llm))
