"""Decodes with an EAGLE-3 head, such as the one that `make quickstart` trains."""

from argparse import ArgumentParser

from decode import LLM, Eagle3DecodingConfig, KvCacheConfig, SamplingParams

parser = ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--head", default="runs/quickstart/head")
args = parser.parse_args()

llm = LLM(
    args.model,
    speculative_config=Eagle3DecodingConfig(speculative_model=args.head, max_draft_len=3),
    kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=0.8),
)
chats = [[{"role": "user", "content": question}] for question in ("Why is the sea salty?", "How do bees make honey?")]
prompts = llm.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
for result in llm.generate(prompts, SamplingParams(max_tokens=48)):
    print(f"{result.outputs[0].text}\n[{result.avg_decoded_tokens_per_iter:.2f} tokens per step]")
