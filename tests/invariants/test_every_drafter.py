"""Every lossless drafter, as the command line names it, generates what transformers does on every family."""

import pytest

from decode import SamplingParams
from decode.drafters.model_free.datastore import Datastore
from decode.drafters.registry import BUILT_IN
from tests.support import tiny, tiny_t5
from tests.support.families import SUPPORTED
from tests.support.reference import hf_generate

TOKENS = 12
PROMPTS = [tiny.PROMPTS[3], tiny.PROMPTS[1]]
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    **{name: SUPPORTED[name] for name in ("qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode")},
    "deepseek_v3": tiny.DEEPSEEK,
    "t5": {},
    "flan_t5": {"flan": True},
}
NAMES = [*(name for name in BUILT_IN if name != "mtp"), "datastore", "model", "head", "all"]


@pytest.fixture(scope="module", params=FAMILIES)
def known(request, tmp_path_factory):
    folder, family, options = tmp_path_factory.mktemp("family"), request.param, FAMILIES[request.param]
    if family.endswith("t5"):
        tiny_t5.save_model(folder / "model", **options)
    else:
        tiny.save_model(folder / "model", family, num_hidden_layers=2, **options)
    target = tiny.load(folder / "model", "float32")
    expected = (tiny_t5.hf_generate if target.prompt_suffix else hf_generate)(target, PROMPTS, TOKENS)
    Datastore.build(expected).save(folder / "datastore", target.source.spec)
    return target, folder, expected


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_generate(name, known):
    target, folder, expected = known
    parts = [part for part in (NAMES[:-1] if name == "all" else [name]) if part != "head" or not target.prompt_suffix]
    if not parts:
        pytest.skip("an encoder-decoder takes no head")
    drafter = tiny.drafter("+".join(str(folder / p) if (folder / p).exists() else p for p in parts), target)
    drafts = [text[-TOKENS:][:4] if "external" in parts else None for text in expected]
    params = [SamplingParams(TOKENS, ignore_eos=True, draft_tokens=draft) for draft in drafts]
    found = tiny.decode(target, drafter, PROMPTS, params)
    assert [request.tokens for request in found] == expected
    if name in ("datastore", "external", "all"):  # These drafters know the text.
        assert tiny.acceptance(found).length > 1.4
