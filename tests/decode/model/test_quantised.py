"""Checkpoints that a backend of transformers reads load and decode. The tests use a small backend of their own."""

import json
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from decode import LLM, HeadDecodingConfig, InputError, SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.linear import PackedLinear, pack_linears
from decode.model.loading.loader import load_target
from tests.support import tiny
from tests.support.adapters import TOKENS, change_config, logits, save_adapter
from tests.support.reference import hf_generate

STEP = 2**-6


class IntegerLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype) * STEP)


@register_quantization_config("integers")
class IntegersConfig(QuantizationConfigMixin):
    def __init__(self, **_):
        self.quant_method = "integers"


@register_quantizer("integers")
class Integers(HfQuantizer):
    is_trainable = False

    def is_serializable(self):
        return False

    def _process_model_before_weight_loading(self, model, **_):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = IntegerLinear
                module.weight = nn.Parameter(module.weight.to(torch.int8), requires_grad=False)


def quantise(folder, real):
    """Rounds every linear layer, the output layer too. Without `real`, the result is stored as floats."""
    weights = load_file(tiny.save_model(folder) / "model.safetensors")
    for name in filter(lambda name: "proj" in name or "lm_head" in name, weights):
        steps = (weights[name] / STEP).round()
        weights[name] = steps.to(torch.int8) if real else steps * STEP
    save_file(weights, folder / "model.safetensors")
    if real:
        change_config(folder / "config.json", quantization_config={"quant_method": "integers"})
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: quantise(tmp_path_factory.mktemp(kind), kind == "real") for kind in ("real", "fake")}


@pytest.mark.parametrize("kind", ["real", "fake"])
def test_a_head_warns_of_quantisation_and_the_text_is_the_targets(kind, folders, head_folder, caplog):
    llm = LLM(folders[kind], dtype="float64", speculative_config=HeadDecodingConfig(speculative_model=head_folder))
    assert "other weights" in caplog.text
    reply = llm.generate(tiny.PROMPTS[0], SamplingParams(12, ignore_eos=True)).outputs[0].token_ids
    assert [tiny.PROMPTS[0] + reply] == hf_generate(llm.engine_thread.engine.target, tiny.PROMPTS[:1], 12)


def test_a_quantised_output_layer_gives_its_matrix_and_passes_a_gradient(folders):
    real, fake = (tiny.load(folders[kind], "float32") for kind in ("real", "fake"))
    assert (real.lm_head.weight.dtype, real.dtype) == (torch.int8, torch.float32)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(real.output_matrix, fake.output_matrix)
    states = torch.randn(2, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for ids in (torch.tensor([3, 8]), torch.arange(tiny.VOCAB_SIZE)):
        expected = fake.logits(states.detach())[:, ids]
        torch.testing.assert_close(real.output_for(ids, packed=True)(states.detach()), expected)
        (gradient,) = torch.autograd.grad(real.output_for(ids, packed=False)(states).sum(), states)
        torch.testing.assert_close(gradient[0], fake.output_matrix[ids].sum(0))


def test_an_adapter_is_not_merged_into_quantised_weights(folders, tmp_path):
    served = save_adapter(tmp_path, folders["fake"], target_modules=["q_proj", "lm_head"])
    target = load_target(ModelCheckpoint(folders["real"], "float32", str(tmp_path)))
    expected = served(TOKENS).logits
    torch.testing.assert_close(logits(target), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(tiny.read(target, TOKENS)[6] @ target.output_matrix.T, expected, atol=1e-3, rtol=0)


def test_a_linear_with_a_wrapped_weight_or_its_own_forward_is_not_packed():
    wrapped, patched, plain = layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)).requires_grad_(False)
    wrapped.weight = nn.Parameter(TwoTensor(torch.ones(4, 4), torch.ones(4, 4)), requires_grad=False)
    patched.forward = torch.round
    pack_linears(layers)
    assert layers[0] is wrapped and layers[1] is patched
    assert isinstance(layers[2], PackedLinear)
    x = torch.randn(3, 4)
    torch.testing.assert_close(layers[2](x), plain(x))


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq"}, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "optimum"),
        ({"quant_method": "torchao", "quant_type": {"default": {"_type": "Int8WeightOnlyConfig"}}}, "torchao"),
    ],
)
def test_a_missing_backend_is_named(settings, package, tmp_path):
    if find_spec(package.replace("-", "_")):
        pytest.skip(f"{package} is installed")
    change_config(tiny.save_model(tmp_path) / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=f"is quantised with .*cannot run here: .*{package}.*Install"):
        LLM(tmp_path)


def test_modelopt_that_leaves_the_weights_alone_is_not_refused(tmp_path):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tiny.save_model(tmp_path, num_hidden_layers=1) / "hf_quant_config.json").write_text(json.dumps(settings))
    assert ModelCheckpoint(tmp_path).quantization is None


def test_an_unknown_method_is_refused(tmp_path):
    change_config(tiny.save_model(tmp_path) / "config.json", quantization_config={"quant_method": "exl9"})
    with pytest.raises(InputError, match="exl9, which transformers cannot load"):
        ModelCheckpoint(tmp_path)
