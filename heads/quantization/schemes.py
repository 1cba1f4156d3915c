"""Reads from a checkpoint's config how each of its modules is quantised."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from heads.weights import find_file
from spec_common.errors import InputError, first_line, require, require_package

MODELOPT_CONFIG = "hf_quant_config.json"
EVERY_MODULE = ""


@dataclass(frozen=True)
class Scheme:
    """Says how one matrix [outputs, inputs] is stored."""

    is_float: bool
    bits: int
    block: tuple[int, int | None] = (1, None)  # the rows and columns that share a scale; None is all columns
    rounds_inputs: bool = False  # whether the checkpoint was made for activations of the weights' own type
    has_zero_points: bool = False

    @property
    def is_fp4(self) -> bool:
        return self.is_float and self.bits == 4

    @property
    def name(self) -> str:
        if self.is_fp4:
            return "NVFP4" if self.block == NVFP4.block else "MXFP4"
        if self.is_float:
            return "FP8" if self.block == FP8.block else "block FP8"
        return f"int{self.bits}"


FP8 = Scheme(is_float=True, bits=8, rounds_inputs=True)
BLOCK_FP8 = replace(FP8, block=(128, 128))
NVFP4 = Scheme(is_float=True, bits=4, block=(1, 16), rounds_inputs=True)
MXFP4 = Scheme(is_float=True, bits=4, block=(1, 32))
MODELOPT_SCHEMES = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": replace(NVFP4, rounds_inputs=False),
}
COMPRESSED_TENSORS_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
)


@dataclass(frozen=True)
class SchemeMap:
    """Gives the scheme of each module, by its name in the checkpoint. The patterns are regular expressions."""

    rules: Sequence[tuple[str, Scheme]]  # The first that matches applies.
    ignored: Sequence[str] = ()

    def scheme_of(self, module: str) -> Scheme | None:
        """Returns the scheme of a module that is stored with scales."""
        return next((scheme for pattern, scheme in self.rules if re.match(pattern, module)), None)

    def ignores(self, module: str) -> bool:
        """Tells whether the config leaves a module unquantised. Loading goes by the stored tensors instead."""
        return any(re.match(pattern, module) for pattern in self.ignored)


def find_settings(name: str, revision: str | None, stated: dict[str, Any] | None) -> dict[str, Any] | None:
    """Returns a model's `quantization_config`: that of ModelOpt's own file, or else the `stated` one of its config."""
    may_be_modelopt = not stated or str(stated.get("quant_method")).startswith("modelopt")
    path = find_file(name, MODELOPT_CONFIG, revision) if may_be_modelopt else None
    if path is None:
        return stated or None
    try:
        settings = json.loads(path.read_bytes())
        settings = settings.get("quantization", settings)
        if settings["quant_algo"] is None:  # Only the KV cache is quantised.
            return stated or None
        return settings | {"quant_method": "modelopt"}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{name} is quantised with NVIDIA ModelOpt, and its {MODELOPT_CONFIG} names no quant_algo. "
            "Download or export it again."
        ) from error


def read_schemes(name: str, settings: Mapping[str, Any] | None) -> SchemeMap | None:
    """Reads the `quantization_config` of the model `name`. Returns None for a format that is left to transformers."""
    if not settings:
        return None
    method = str(settings.get("quant_method"))
    try:
        if method == "fp8":
            return _fp8_schemes(settings)
        if method == "mxfp4":
            return SchemeMap([(r".*\.experts\.", MXFP4)])
        if method == "compressed-tensors":
            return _compressed_tensors_schemes(name, settings)
        # Some releases of ModelOpt state no method.
        if method.startswith("modelopt") or "quant_algo" in settings:
            return _modelopt_schemes(name, settings.get("quantization", settings))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, re.error) as error:
        raise InputError(
            f"{name} is quantised with {method}, in a way that cannot be read: {_reason(error)}. "
            "Choose another checkpoint, or correct the quantization_config in its config.json."
        ) from error
    return None


def _reason(error: Any) -> str:
    """The first line of one of pydantic's errors only counts its faults."""
    reason = error.errors()[0]["msg"] if hasattr(error, "errors") else first_line(error)
    return reason.rstrip(".")


def _fp8_schemes(settings: Mapping[str, Any]) -> SchemeMap:
    scheme = FP8
    block = settings.get("weight_block_size", BLOCK_FP8.block)
    if block:
        rows, columns = block
        if min(rows, columns) < 1:
            raise ValueError(f"weight_block_size is {block}")
        scheme = replace(FP8, block=(rows, columns))
    ignored = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ()
    return SchemeMap([(EVERY_MODULE, scheme)], _from_globs(ignored))


def _modelopt_schemes(name: str, settings: Mapping[str, Any]) -> SchemeMap:
    def scheme_for(algorithm: str) -> Scheme:
        require(
            algorithm in MODELOPT_SCHEMES,
            f"{name} is quantised with NVIDIA ModelOpt's {algorithm}, which we do not implement. "
            f"Choose a checkpoint in one of {', '.join(MODELOPT_SCHEMES)}.",
        )
        return MODELOPT_SCHEMES[algorithm]

    if settings["quant_algo"] == "MIXED_PRECISION":
        layers = settings["quantized_layers"]
        schemes = [scheme_for(layer["quant_algo"]) for layer in layers.values()]
        return SchemeMap(list(zip(_from_globs(layers), schemes, strict=True)))
    ignored = settings.get("exclude_modules") or settings.get("ignore") or ()
    return SchemeMap([(EVERY_MODULE, scheme_for(settings["quant_algo"]))], _from_globs(ignored))


def _from_globs(globs: Iterable[str]) -> list[str]:
    """A glob names a module by the end of its name, and with it all that the module holds."""
    return [r"(.*\.)?" + re.escape(glob).replace(r"\*", ".*") + r"(\.|$)" for glob in globs]


def _compressed_tensors_schemes(name: str, settings: Mapping[str, Any]) -> SchemeMap | None:
    """Sparse, rotated and uncompressed checkpoints need the library's own modules, which transformers puts in."""
    require_package("compressed_tensors", f"The quantised model {name}")
    from compressed_tensors.quantization import QuantizationConfig

    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or settings.get("transform_config") or settings.get("quantization_status") != "compressed":
        return None
    config: Any = QuantizationConfig.model_validate(
        {key: value for key, value in settings.items() if key in QuantizationConfig.model_fields}
    )
    rules = []
    for group in config.config_groups.values():
        if group.weights is None or (group.format or config.format) not in COMPRESSED_TENSORS_FORMATS:
            return None
        if any(target != "Linear" and target[:1].isupper() for target in group.targets):  # another class of module
            return None
        rules += [(target, _compressed_tensors_scheme(group)) for target in group.targets]
    # As in the library, a name goes before a regular expression, and that before the class.
    rules.sort(key=lambda rule: (rule[0] == "Linear", rule[0].startswith("re:")))
    return SchemeMap(
        [(_from_target(target), scheme) for target, scheme in rules], list(map(_from_target, config.ignore or ()))
    )


def _compressed_tensors_scheme(group: Any) -> Scheme:
    weights = group.weights
    inputs = group.input_activations
    block = FP8.block
    if weights.strategy == "block":
        block = tuple(weights.block_structure)
    elif weights.strategy in ("group", "tensor_group"):
        block = (1, weights.group_size)
    rounds_inputs = inputs is not None and (inputs.type, inputs.num_bits) == (weights.type, weights.num_bits)
    return Scheme(weights.type == "float", weights.num_bits, block, rounds_inputs, not weights.symmetric)


def _from_target(target: str) -> str:
    if target == "Linear":
        return EVERY_MODULE
    return re.compile(target.removeprefix("re:")).pattern if target.startswith("re:") else re.escape(target) + "$"
