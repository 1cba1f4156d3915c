"""transformers keeps gpt-oss's experts in MXFP4 on a GPU. Here a CPU stands in for its kernel from the Hub."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from transformers.integrations import hub_kernels, mxfp4
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

from decode import SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.linear import bytes_read
from decode.model.quantization.memory import bytes_on_gpu
from decode.model.sharding.fake_mesh import fake_mesh
from tests.support import families, quantised, tiny
from tests.support.adapters import save_adapter
from tests.support.quantised_kernels import imitate_gpu

HOPPER = (9, 0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = families.SUPPORTED["gpt_oss"] | {"num_hidden_layers": 2}
    folder = tiny.save_model(tmp_path_factory.mktemp("mxfp4") / "model", "gpt_oss", **sizes)
    return folder, quantised.as_mxfp4(folder)


@pytest.fixture
def get_kernel(monkeypatch):
    """Imitates a GPU, and returns the stand-in for the function that fetches the kernel."""
    imitate_gpu(monkeypatch, HOPPER)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(hub_kernels, "get_kernel", Mock())
    return hub_kernels.get_kernel


def test_transformers_runs_the_experts_from_their_quantised_weights(folders, get_kernel, monkeypatch, caplog):
    def keep_layout(blocks, scales, _):
        return SimpleNamespace(blocks=blocks.mT.unflatten(2, (-1, 16)), scales=scales.mT), None

    def expand_and_run(mlp, states):
        plain = GptOssMLP(expected.source.config).bfloat16()
        plain.load_state_dict(mlp.state_dict(), strict=False)
        for name in ("gate_up_proj", "down_proj"):
            stored = getattr(mlp.experts, name)
            getattr(plain.experts, name).data = mxfp4.convert_moe_packed_tensors(stored.blocks, stored.scales)
        return plain(states)

    monkeypatch.setattr(mxfp4, "swizzle_mxfp4", keep_layout)
    monkeypatch.setattr(mxfp4, "megablocks_moe_forward", expand_and_run)  # what transformers calls on a CPU
    expected = tiny.load(folders[1], "bfloat16")
    found = tiny.load(folders[0], "bfloat16")
    assert "expanded" not in caplog.text
    assert type(found.model.model.layers[0].mlp.experts) is mxfp4.Mxfp4GptOssExperts

    params = SamplingParams(4, ignore_eos=True)
    replies = [tiny.decode(target, None, [[5, 9, 77]], params, max_seq_len=32)[0].reply for target in (found, expected)]
    assert replies[0] == replies[1]

    plain = found.source.build_model()
    kept, expanded = (bytes_on_gpu(plain, found.source.schemes, HOPPER, is_shard) for is_shard in (False, True))
    loaded = [bytes_read(target.model) + target.embed.weight.nbytes for target in (found, expected)]
    assert [kept, expanded] == pytest.approx(loaded, rel=0.02)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    assert bytes_on_gpu(plain, found.source.schemes, HOPPER, False) == expanded


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("float16", "their kernel needs bfloat16"),
        ("old GPU", "their kernel needs bfloat16, and compute capability 8.0"),
        ("shard", "their kernel is not used with tensor parallelism"),
        ("adapter", "an adapter is merged into them"),
        ("turned off", "USE_HUB_KERNELS turns their kernel off"),
        ("offline", "their kernel could not be loaded (no cached copy)"),
    ],
)
def test_the_experts_are_expanded_otherwise(case, reason, folders, get_kernel, monkeypatch, tmp_path, caplog):
    folder, twin = folders
    get_kernel.side_effect = OSError("no cached copy")
    if case == "old GPU":
        imitate_gpu(monkeypatch, (7, 5))
    if case == "turned off":
        monkeypatch.setenv("USE_HUB_KERNELS", "0")
    if case == "adapter":
        save_adapter(tmp_path, twin, target_modules=["q_proj"])
    dtype = "float16" if case == "float16" else "bfloat16"
    with fake_mesh(2 if case == "shard" else 1) as mesh:
        source = ModelCheckpoint(folder, dtype, tmp_path if case == "adapter" else None, tensor_parallel=mesh)
        model = source.load_model(keep_quantized=True)
    assert f"MXFP4 experts of {folder} are being expanded to {dtype}, because {reason}" in caplog.text
    assert model.model.layers[0].mlp.experts.down_proj.dtype == source.dtype
    assert get_kernel.called == (case == "offline")
