"""Under a JSON schema, every finished reply validates, and every drafter gives the text of plain decoding."""

import json

import jsonschema
import llguidance
import pytest
import torch
from llguidance.hf import from_tokenizer

from decode import GuidedDecodingParams, SamplingParams
from decode.drafters.model_free.datastore import Datastore
from decode.drafters.registry import BUILT_IN
from decode.grammar.compiler import JSON_LAYOUT
from tests.support import schemas, tiny

SCHEMAS = schemas.varied_schemas(120)
PROMPTS = [tiny.PROMPTS[index % len(tiny.PROMPTS)] for index in range(len(SCHEMAS))]
NAMES = [*(name for name in BUILT_IN if name != "mtp"), "datastore", "model", "head", "head+ngram"]


def params_for(index, **options):
    """Every other request is greedy, and the rest are seeded."""
    sampling = {"temperature": 0.9, "top_k": 30, "seed": index} if index % 2 else {}
    return SamplingParams(80, guided_decoding=GuidedDecodingParams(json=SCHEMAS[index]), **sampling, **options)


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    target = tiny.load(schemas.save_model(folder / "model"))
    plain = tiny.decode(target, None, PROMPTS, list(map(params_for, range(len(SCHEMAS)))))
    Datastore.build([request.tokens for request in plain]).save(folder / "datastore", target.source.spec)
    return target, folder, plain


def test_every_finished_reply_validates(known):
    *_, plain = known
    finished = [
        (request, schema) for request, schema in zip(plain, SCHEMAS, strict=True) if request.finish_reason == "stop"
    ]
    assert len(finished) > 100
    for request, schema in finished:
        jsonschema.validate(json.loads(request.text), schema)


def test_plain_decoding_takes_the_likeliest_allowed_token_of_transformers_logits(known):
    target, _, plain = known
    model = target.source.load_model()
    vocabulary = from_tokenizer(target.source.tokenizer, tiny.VOCAB_SIZE)
    for request, schema in list(zip(plain, SCHEMAS, strict=True))[::6]:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)
        matcher = llguidance.LLMatcher(vocabulary, grammar)
        logits = model(torch.tensor([request.tokens])).logits[0, request.prompt_length - 1 :]
        for row, token in zip(logits, request.reply, strict=False):
            is_allowed = torch.tensor(list(matcher.compute_logit_bias())) > 0
            assert row.masked_fill(~is_allowed, -torch.inf).argmax() == token
            matcher.consume_token(token)


@pytest.mark.parametrize("name", NAMES)
def test_a_drafter_gives_the_text_of_plain_decoding(name, known):
    target, folder, plain = known
    drafter = tiny.drafter(str(folder / name) if (folder / name).exists() else name, target)
    drafts = [request.reply[:4] if name == "external" else None for request in plain]
    params = [params_for(index, draft_tokens=draft) for index, draft in enumerate(drafts)]
    found = tiny.decode(target, drafter, PROMPTS, params)
    assert [request.reply for request in found] == [request.reply for request in plain]
    assert tiny.acceptance(found).length > 1.4  # Even a useless drafter gains the forced tokens.
