"""Accounts for every key in a published head's config: we read it, know it to be harmless, or refuse it by name.

A head that runs without one of its settings still gives the right text, so nothing else would show the fault.
"""

import re

from heads.formats.llama_config import ROPE_KEYS, SIZES
from heads.formats.mappings import LAYER, FormatMapping, Settings
from heads.spec import TargetSpec
from spec_common.errors import InputError, require
from spec_common.typed_config import typed

# These keys may have only the value that describes Llama's layer.
FIXED = {
    "hidden_act": "silu",
    "hidden_activation": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "position_embedding_type": "rope",
    "logit_scale": 1,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "pruned_heads": {},
}
# The families whose layer is Llama's, or differs from it only by tensors that we would find.
LLAMA_LIKE = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")

PROVENANCE = r"_.*|.*_version|.*name_or_path|architectures|model_type|auto_map(\..*)?|speculators_config\..*"
STORAGE = r"dtype|torch_dtype|use_bfloat16|tie_word_embeddings|tie_encoder_decoder|max_position_embeddings"
TRAINING = r".*dropout|.*_pdrop|initializer_range|pretraining_tp|gradient_checkpointing|tf_legacy_loss|finetuning_task"
SPECIAL_TOKENS = r"(bos|eos|pad|sep|decoder_start|forced_bos|forced_eos|image|video|vision(_start|_end)?)_token_id"
# transformers 4 wrote these defaults into every nested config.
CALLING = (
    r"use_cache|return_dict(_in_generate)?|output_(attentions|hidden_states|scores)|torchscript|is_decoder|"
    r"chunk_size_feed_forward|cross_attention_hidden_size|(id2label|label2id|task_specific_params)(\..*)?|"
    r"problem_type|tokenizer_class|prefix|attn_implementation|cache_implementation"
)
GENERATION = (
    r"(max|min)_length|do_sample|early_stopping|num_beams|num_beam_groups|num_return_sequences|temperature|top_[kp]|"
    r"typical_p|(diversity|repetition|length|exponential_decay_length)_penalty|(encoder_)?no_repeat_ngram_size|"
    r"bad_words_ids|remove_invalid_values|(begin_)?suppress_tokens"
)
HARMLESS = re.compile("|".join([PROVENANCE, STORAGE, TRAINING, SPECIAL_TOKENS, CALLING, GENERATION]))
MOST_NAMED = 8


def check_types(contract: FormatMapping, settings: Settings) -> None:
    """Makes each size in `settings` a number, or raises a ValueError that names it."""
    prefix = contract.layer_keys or ""
    kinds = {prefix + name: float if name == "rms_norm_eps" else int for name in SIZES.values()}
    kinds |= {f"{prefix}rope_theta": float, f"{prefix}sliding_window": int, "num_target_layers": int}
    for name, kind in kinds.items():
        if settings.get(name) is not None and type(settings[name]) is not int:
            try:
                settings[name] = typed(settings[name], kind, name)
            except InputError as error:
                raise ValueError(str(error)) from error


def check_keys(contract: FormatMapping, settings: Settings, target: TargetSpec) -> None:
    """Refuses a config that asks for anything that we would not do. A key that is null asks for nothing."""
    stated = {name: value for name, value in settings.items() if value is not None}
    for name, value in stated.items():
        only = contract.only.get(name, FIXED.get(name.removeprefix(LAYER), value))
        require(value is only or value == only, f"its {name} is {value}, and we support only {only}")
    if contract.kind != "medusa":  # which has no attention
        for prefix in {"", contract.layer_keys or ""}:
            _check_window(stated, prefix, target)
    if contract.layer_keys is not None:
        family = stated.get(f"{contract.layer_keys}model_type", "llama")
        require(family in LLAMA_LIKE, f"its model_type is {family}, and heads here have the layer of Llama or Qwen")
    require("dflash2" not in str(stated.get("architectures")).lower(), "its architectures name DFlash 2")

    unknown = [name for name in stated if not _is_known(name, stated[name], contract)]
    if unknown:
        named = ", ".join(unknown[:MOST_NAMED])
        raise InputError(
            f"its config.json sets {named}, which we do not implement. "
            "If a key does not change what the head computes, remove it from a copy of the head"
        )


def _check_window(stated: Settings, prefix: str, target: TargetSpec) -> None:
    layer_types = stated.get(f"{prefix}layer_types", [])
    others = [kind for kind in layer_types if kind not in ("full_attention", "sliding_attention")]
    require(not others, f"its layer_types include {others[:1]}, and heads here have full attention")
    window = stated.get(f"{prefix}sliding_window")
    if window and window >= target.max_positions:  # no context is long enough to reach it
        return
    require("sliding_attention" not in layer_types, "its layer_types have layers with a sliding window")
    # Mistral has no switch for its window, and Qwen states a size even when the switch is off.
    is_on = stated.get(f"{prefix}use_sliding_window", not layer_types)
    require(not (window and is_on), f"its sliding_window is {window}, and heads here attend to the whole context")


def _is_known(name: str, value: object, contract: FormatMapping) -> bool:
    if name in contract.only or name in contract.also_known or any(key.theirs == name for key in contract.keys):
        return True
    plain = name.removeprefix(LAYER)
    if value == {} or plain in FIXED or plain in WINDOW_KEYS or HARMLESS.fullmatch(plain):
        return True
    if name in ("speculators_model_type", "num_target_layers", "target_hidden_size"):
        return True
    # Medusa and Hydra state no layer of their own, so in their configs these keys describe the target.
    is_layer_key = plain.partition(".")[0] in (*SIZES.values(), *ROPE_KEYS, "num_hidden_layers")
    return is_layer_key and name == (contract.layer_keys or "") + plain
