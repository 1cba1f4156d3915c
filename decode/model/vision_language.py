"""Finds the transformers class of a checkpoint, and keeps only the text half of one that also reads images or sound.

Such a checkpoint is loaded with its own class, so the names in its adapters and quantisation settings still apply.
"""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

MODALITIES = ("image", "audio")


def model_classes(config: Any) -> tuple[Any, Any] | None:
    """Returns the auto class that loads a config, and the model class that it chooses, if it generates text."""
    candidates: list[tuple[Any, Any]] = []
    if not config.is_encoder_decoder:
        candidates.append((AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING))
        candidates.append((AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING))
    elif hasattr(config, "num_decoder_layers"):
        candidates.append((AutoModelForSeq2SeqLM, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING))
    for auto_class, models in candidates:
        if type(config) in models:
            return auto_class, models[type(config)]
    return None


def tower_names(model: Any) -> list[str]:
    """Returns the names of a model's encoders of images and sound."""
    towers = [model.get_encoder(modality) for modality in MODALITIES]
    return [name for name, module in model.named_modules() if name and module in towers]


def drop_towers(model: Any) -> None:
    """Frees the encoders of images and sound, which text never reaches."""
    for name in tower_names(model):
        tower = model.get_submodule(name)
        # The tower itself stays, because transformers looks for its config when it changes the attention function.
        for part, _ in [*tower.named_children(), *tower.named_parameters(recurse=False)]:
            delattr(tower, part)
