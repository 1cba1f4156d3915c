"""Accounts for every key in a published head's config: we read it, know it to be harmless, or refuse it by name.

A head that runs without one of its settings still gives the right text, so nothing else would show the fault.
"""

import re

from heads.formats.llama_config import ROPE_KEYS, SIZES
from heads.formats.mappings import LAYER, FormatMapping, Settings
from heads.formats.windows import BLOCK_KEYS, WINDOW_KEYS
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
# These families have Llama's layer, or one that differs only by tensors, which the check of the weights would report.
LLAMA_LIKE = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")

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
MAX_KEYS_IN_MESSAGE = 8


def check_types(mapping: FormatMapping, settings: Settings) -> None:
    """Converts each size in `settings` to a number, in place, or raises a ValueError that names it."""
    prefix = mapping.layer_prefix or ""
    types: dict[str, type] = {prefix + name: int for name in SIZES.values()}
    types[f"{prefix}rms_norm_eps"] = float
    types[f"{prefix}rope_theta"] = float
    types[f"{prefix}sliding_window"] = int
    types["num_target_layers"] = int
    for name, expected_type in types.items():
        value = settings.get(name)
        if value is None or type(value) is int:
            continue
        try:
            settings[name] = typed(value, expected_type, name)
        except InputError as error:
            raise ValueError(str(error)) from error


def check_keys(mapping: FormatMapping, settings: Settings) -> None:
    """Refuses a config that asks for anything that we would not do. A key that is null asks for nothing."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        supported = mapping.required_values.get(name, FIXED.get(name.removeprefix(LAYER), value))
        require(value is supported or value == supported, f"its {name} is {value}, and we support only {supported}")
    if mapping.layer_prefix is not None:
        family = given.get(f"{mapping.layer_prefix}model_type", "llama")
        require(family in LLAMA_LIKE, f"its model_type is {family}, and we support only the layers of Llama and Qwen")

    unknown = [name for name, value in given.items() if not _is_known(name, value, mapping)]
    if unknown:
        raise InputError(
            f"its config.json sets {', '.join(unknown[:MAX_KEYS_IN_MESSAGE])}, which we do not implement. "
            "If a key does not change what the head computes, remove it from a copy of the head"
        )


def _is_known(name: str, value: object, mapping: FormatMapping) -> bool:
    if name in mapping.required_values or name in mapping.other_known_keys:
        return True
    if any(key.theirs == name for key in mapping.keys):
        return True
    if mapping.kind == "dflash" and name in BLOCK_KEYS:
        return True
    short_name = name.removeprefix(LAYER)
    if value == {} or short_name in FIXED or short_name in WINDOW_KEYS or HARMLESS.fullmatch(short_name):
        return True
    if name in ("speculators_model_type", "num_target_layers", "target_hidden_size"):
        return True
    # Medusa and Hydra describe no layer of their own, so in their configs these keys describe the target.
    is_layer_key = short_name.partition(".")[0] in (*SIZES.values(), *ROPE_KEYS, "num_hidden_layers")
    return is_layer_key and name == (mapping.layer_prefix or "") + short_name
