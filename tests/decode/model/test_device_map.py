"""A target can be spread over devices. The tests use CPUs behind accelerate's hooks, and fake GPUs."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from decode import LLM, InputError, KvCacheConfig, SamplingParams
from decode.cli.main import main
from decode.core.hardware import first_gpus
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.engine.engine import Engine
from decode.kv_cache.layout import KVLayer
from decode.model.checkpoint import ModelCheckpoint
from decode.model.device_map import layer_devices
from decode.model.loading.loader import load_target
from heads import build_head
from spec_kernels import AttentionMetadata, dispatch
from tests.support import tiny
from tests.support.devices import CPUS, FAKES
from tests.support.families import SUPPORTED

GPUS = [torch.device("cuda", index) for index in range(3)]
PARAMS = SamplingParams(12, ignore_eos=True)


def test_layers_lie_in_order_with_few_on_the_primary_device():
    assert layer_devices(3, 1) == [0, 0, 0]
    assert Counter(layer_devices(80, 4)) == {0: 11, 1: 23, 2: 23, 3: 23}
    for layers in range(2, 130):
        for devices in range(2, min(layers, 16) + 1):
            places = layer_devices(layers, devices)
            on_primary, *on_others = map(places.count, range(devices))
            assert places == sorted(places) and on_primary + sum(on_others) == layers
            assert 2 * on_primary <= max(on_others) <= min(on_others) + 1 and min(on_others) > 0


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma2", "gemma4_text"])
def test_a_spread_target_decodes_and_reads_as_a_whole_one(family, tmp_path, weights_stay):
    # Past ten layers, one's name begins another's.
    sizes = {"num_hidden_layers": 12 if family == "llama" else 6, **SUPPORTED.get(family, {})}
    folder = tiny.save_model(tmp_path, family, tie_word_embeddings=True, **sizes)
    whole, spread = tiny.load(folder), load_target(ModelCheckpoint(folder, "float64", devices=CPUS))
    places = [CPUS[index] for index in layer_devices(spread.num_layers, 3)]
    assert [layer._hf_hook.execution_device for layer in spread._layers] == places
    assert spread.lm_head.weight is spread.embed.weight and spread.weights_hash == whole.weights_hash

    # A tensor forgets the index of its CPU.
    spread.kv_layers = [replace(layer, device=place) for layer, place in zip(spread.kv_layers, places, strict=True)]
    plain = tiny.decode(whole, None, tiny.PROMPTS[:3], PARAMS)
    drafter = MergedDrafter([HeadDrafter(tiny.head(spread), TreeShape(2, 2, 4)), tiny.Oracle(plain, decoys=True)])
    drafted = tiny.decode(spread, drafter, tiny.PROMPTS[:3], PARAMS)
    assert [r.tokens for r in drafted] == [r.tokens for r in plain] and tiny.acceptance(drafted).length > 2

    spread.kv_layers, tokens = whole.kv_layers, torch.tensor([plain[2].tokens])
    torch.testing.assert_close(tiny.read(spread, tokens, tiny.TAPS), tiny.read(whole, tokens, tiny.TAPS))


def test_hidden_states_of_each_gpu_return_to_the_primary_device(on_fake_gpus):
    target = on_fake_gpus
    assert target.device == FAKES[0] and target.kv_devices == [FAKES[index] for index in layer_devices(6, 3)]
    tokens = torch.zeros(9, dtype=torch.int64, device=target.device)
    for taps in ([0, 2, 5, 6], [4]):
        hidden_states = target.read(tokens, [4, 5], taps)
        assert {tap: states.device for tap, states in hidden_states.items()} == dict.fromkeys(taps, FAKES[0])


def test_a_step_keeps_pages_with_their_layers_and_sends_each_gpu_its_metadata_once(on_fake_gpus, monkeypatch):
    target, sent = on_fake_gpus, []
    with torch.device(target.device):
        head = build_head(tiny.head_config(), target.source.spec)
    engine = Engine(target, HeadDrafter(head, TreeShape(2, 2, 4)))
    assert [keys.device for keys, _ in engine.runner.store.runs] == FAKES

    request = engine.request([5, 9], PARAMS)
    engine.submit(request)
    engine.scheduler.admit()
    monkeypatch.setattr(
        AttentionMetadata,
        "to",
        lambda metadata, device, to=AttentionMetadata.to: sent.append(device) or to(metadata, device),
    )
    verified = engine.runner.step(tiny.next_plan(engine, requests=[request])).verified
    assert sent == FAKES[1:]
    assert {x.device for x in (verified.tokens, engine.drafter.states)} == {FAKES[0]}


def test_a_packed_linear_still_fetches_its_input(on_fake_gpus):
    """OPT's last projection needs this, because it follows the last layer."""
    assert on_fake_gpus.logits(torch.zeros(1, 64, device=FAKES[2])).device == FAKES[0]


def test_the_tightest_device_sizes_the_cache(monkeypatch):
    free = dict.fromkeys(GPUS, 64_000)
    monkeypatch.setattr("decode.kv_cache.cache.free_bytes", free.get)
    config = KvCacheConfig(free_gpu_memory_fraction=0.5, tokens_per_block=10)
    shapes = [[KVLayer(1, 4, 4, GPUS[index]) for index in (0, 1, 1)], [KVLayer(1, 2, 2, GPUS[0])]]
    assert config.pages(shapes, torch.bfloat16, 1000) == 100  # 32 bytes a token on the second
    free[GPUS[0]] = 24_000
    assert config.pages(shapes, torch.bfloat16, 1000) == 50  # 24 on the primary device, with the head's


def test_a_kernel_is_launched_on_the_gpu_of_its_tensors(monkeypatch):
    current, launched = [0], []

    class Current:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *_):
            current.pop()

    @dispatch.has_kernel
    def operation(x):
        raise AssertionError("the reference ran")

    kernels = type("Kernels", (), {"operation": lambda x: launched.append(current[-1])})
    with FakeTensorMode():
        tensors = [torch.empty(1, device=GPUS[index]) for index in (2, 0)]
    for name, value in {"TRITON_DEVICES": {"cuda"}, "find_spec": bool, "import_module": lambda _: kernels}.items():
        monkeypatch.setattr(dispatch, name, value)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", Current)
    for x in tensors:
        operation(x)
    assert launched == [2, 0] and current == [0]


def test_too_many_gpus_are_refused(llama_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert first_gpus(3, "--gpus") == GPUS
    with pytest.raises(InputError, match="pipeline_parallel_size is 4, and this machine shows 3 GPUs"):
        LLM(llama_folder, pipeline_parallel_size=4)
    with pytest.raises(InputError, match="--gpus is 0"):
        main(["generate", "--model", str(llama_folder), "--gpus", "0", "Hi"])
    with pytest.raises(InputError, match="--gpus is 4"):
        main(["bench", "--model", str(llama_folder), "--gpus", "4", "--drafter", "ngram"])
    with pytest.raises(InputError, match="6 layers cannot be spread over 7"):
        ModelCheckpoint(llama_folder, devices=CPUS[:1] * 7)


@pytest.mark.parametrize(
    "step", ["transformers.AutoModelForCausalLM.from_pretrained", "decode.model.target.pack_linears"]
)
def test_running_out_of_memory_while_loading_points_to_more_gpus(step, llama_folder, monkeypatch):
    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(step, run_out)
    with pytest.raises(InputError, match=r"does not fit.*--gpus, pipeline_parallel_size .* target\.gpus"):
        LLM(llama_folder)
