"""Times a random Qwen3.5 of 300M weights: plain decoding against transformers', and a tree against one token.

python -m benchmarks.hybrid_speed
"""

import random
from argparse import ArgumentParser
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.step_rounds import PLAIN_STEP, STEPS_IN_A_ROW, Step, print_times, time_round, tree_passes
from decode import SamplingParams
from decode.constants import WEIGHTS
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from spec_common.console import out, run_command

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These are the layers of Qwen3.5-0.8B, of which there are half as many, with a smaller vocabulary.
SIZES = {
    **{"num_hidden_layers": 12, "hidden_size": 1024, "intermediate_size": 3584},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"vocab_size": 49152, "tie_word_embeddings": True},
}
CONTEXT = 128


@torch.inference_mode()
def main(argv: list[str]) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=WEIGHTS)
    parser.add_argument("--nodes", type=int, nargs="*", default=[8, 16])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)

    with TemporaryDirectory() as folder:
        num_weights = _save_model(folder)
        source = ModelCheckpoint(folder, weights=args.weights)
        target = load_target(source)
        stock = {dtype: source.load_model(dtype=dtype) for dtype in (torch.float32, torch.bfloat16)}
    prompt = random.Random(0).choices(range(target.vocab_size), k=CONTEXT)
    engine = Engine(target, None, EngineConfig(max_batch_size=1))
    engine.submit(engine.request(prompt, SamplingParams(2 + args.rounds * STEPS_IN_A_ROW, ignore_eos=True)))
    engine.step()
    work: dict[str, Step] = {PLAIN_STEP: engine.step}
    work |= {f"transformers in {dtype}": _stock_step(model, prompt) for dtype, model in stock.items()}
    work |= tree_passes(target, prompt, args.nodes)

    rounds = [time_round(work, target.device) for _ in range(args.rounds)]
    out.print(f"{num_weights / 1e6:.0f}M weights, on {torch.get_num_threads()} threads")
    print_times(rounds)


def _save_model(folder: str) -> int:
    """Saves the model in bfloat16, as Qwen3.5 is published. Returns how many weights it has."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return model.num_parameters()


def _stock_step(model: Any, prompt: list[int]) -> Step:
    """Prefills the prompt, and returns a function that decodes one token with none of the overhead of `generate`."""
    cache = DynamicCache(config=model.config)
    tokens = torch.tensor([prompt], device=model.device)

    def step() -> None:
        nonlocal tokens
        tokens = model(tokens, cache=cache, use_cache=True, logits_to_keep=1).logits.argmax(dim=2)

    step()
    return step


if __name__ == "__main__":
    run_command(main)
