"""Decodes with an MTP module, and uses relaxed acceptance while the model thinks. That changes the thinking's text."""

from argparse import ArgumentParser

from transformers import AutoTokenizer

from decode import LLM, MTPDecodingConfig, SamplingParams

parser = ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help="a model that thinks between two special tokens")
parser.add_argument("--head", help="an MTP head from `fit` (default: the model's own, as DeepSeek-R1 has)")
parser.add_argument("--thinking", nargs=2, default=["<think>", "</think>"], metavar=("BEGIN", "END"))
args = parser.parse_args()

begin, end = AutoTokenizer.from_pretrained(args.model).convert_tokens_to_ids(args.thinking)
config = MTPDecodingConfig(
    speculative_model=args.head,
    max_draft_len=3,
    use_relaxed_acceptance_for_thinking=True,
    relaxed_topk=10,
    relaxed_delta=0.6,
    begin_thinking_phase_token=begin,
    end_thinking_phase_token=end,
)
llm = LLM(args.model, speculative_config=config)
chat = [{"role": "user", "content": "Is 391 a prime?"}]
prompt = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
result = llm.generate(prompt, SamplingParams(max_tokens=128))
print(f"{result.outputs[0].text}\n[{result.avg_decoded_tokens_per_iter:.2f} tokens per step]")
