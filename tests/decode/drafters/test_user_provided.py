"""Tests the drafts that a request brings, and those of the user's own drafter."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats

from decode import LLM, InputError, SamplingParams
from decode.drafters.merged import MergedDrafter
from decode.drafters.user_provided import UserProvidedDecodingConfig
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.verify.rejection import RejectionSampling
from tests.support import tiny
from tests.support.drafting import drafted, leaves, request, staged

GREEDY = SamplingParams(12, ignore_eos=True)


@pytest.fixture(scope="module")
def plain(llama):
    return tiny.decode(llama, None, tiny.PROMPTS, GREEDY)


@pytest.fixture
def external(llama):
    return lambda **options: UserProvidedDecodingConfig(max_draft_len=6, **options).build(llama.source.spec)


class OracleDrafter:
    """Drafts the next three tokens of known texts. For the one with the prompt [200], it calls `fault`."""

    def __init__(self, finished, fault=None):
        self.texts = {request.tokens[0]: request.tokens for request in finished}
        self.fault = fault
        self.managers = set()

    def prepare_draft_tokens(self, scheduled_requests, resource_manager=None):
        self.managers.add(resource_manager)
        for view in scheduled_requests.generation_requests:
            tokens = view.get_tokens(0)
            assert view.py_orig_prompt_len + view.py_max_new_tokens == len(self.texts[tokens[0]])
            draft = np.array(self.texts[tokens[0]][len(tokens) :][:3])
            view.py_draft_tokens = self.fault() if self.fault and tokens[0] == 200 else draft
            tokens.clear()
        scheduled_requests.generation_requests.clear()


@pytest.mark.parametrize(
    ("reply", "draft"), [([], [(5, 6, 7)]), ([5, 6], [(7,)]), ([5, 6, 7], []), ([9], []), ([9, 6], [])]
)
def test_what_is_left_is_drafted_while_the_reply_agrees(reply, draft, external):
    one = request([1, 2], draft_tokens=[5, 6, 7])
    one.tokens += reply
    assert leaves(drafted(external(), one)) == draft


@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_given_draft_is_accepted_as_far_as_it_is_right(temperature, with_head, llama, external):
    params = SamplingParams(12, temperature, seed=1, ignore_eos=True)
    plain = tiny.decode(llama, None, tiny.PROMPTS, params)
    rights = [6, 5, 0, 2, 0]
    drafts = [(r.reply[:right] + [(r.reply[right] + 1) % 300] * 6)[:6] for r, right in zip(plain, rights, strict=True)]
    each = [SamplingParams(12, temperature, seed=1, ignore_eos=True, draft_tokens=d) for d in [*drafts[:4], None]]
    drafter = MergedDrafter([tiny.drafter("head", llama), external()]) if with_head else external()
    found = tiny.decode(llama, drafter, tiny.PROMPTS, each, overlap=True)
    assert [r.tokens for r in found] == [r.tokens for r in plain]
    assert with_head or [r.acceptance.accepted for r in found] == rights


def test_a_given_draft_is_resumed_when_a_step_takes_only_part_of_it(llama, plain, external):
    params = SamplingParams(12, ignore_eos=True, draft_tokens=plain[0].reply[:6])
    (found,) = tiny.decode(llama, external(), tiny.PROMPTS[:1], params, draft_limit=lambda _: 2)
    assert found.tokens == plain[0].tokens
    assert found.acceptance.steps == {3: 2, 1: 6}


def test_too_long_a_given_draft_is_refused(llama, external):
    with pytest.raises(InputError, match=r"has 7 tokens.*takes 6.*max_draft_len"):
        Engine(llama, external()).request([5], SamplingParams(draft_tokens=[1] * 7))


def test_draft_probs_come_from_the_remaining_logits_or_are_one_hot(external):
    logits = torch.randn(3, tiny.VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    sampled, chosen = request([1], draft_tokens=[5, 6, 7], draft_logits=logits), request([1], draft_tokens=[8, 9, 3])
    sampled.tokens.append(5)
    _, tree = staged(external(), sampled, chosen, needs_draft_probs=True)
    torch.testing.assert_close(tree.draft_probs[0, :2], logits[1:].softmax(1))
    assert tree.draft_probs[1, range(3), [8, 9, 3]].tolist() == [1, 1, 1]
    torch.testing.assert_close(tree.draft_probs.sum(2), torch.ones(2, 4))
    assert staged(external(), sampled, chosen)[1].draft_probs is None
    assert staged(external(), chosen, needs_draft_probs=True)[1].draft_probs is None


def test_a_sampled_draft_that_is_resumed_keeps_the_distribution_under_rejection_sampling(tmp_path):
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=1, hidden_size=16, head_dim=4))
    model, prompt, count = target.source.load_model(), [5, 9], 2000
    two_tokens = torch.full((tiny.VOCAB_SIZE,), -torch.inf).index_fill(0, torch.tensor([2, 3]), 0)
    target.lm_head.register_forward_hook(lambda _, __, logits: logits + two_tokens)
    replies = torch.tensor(list(product([2, 3], repeat=4)))
    logits = model(torch.cat([torch.tensor(prompt).expand(16, -1), replies], dim=1)).logits[:, 1:-1] + two_tokens
    exact = logits.softmax(2).gather(2, replies[:, :, None]).prod(1)[:, 0]

    draft_logits = two_tokens.repeat(4, 1)
    draft_logits[:, 2] = torch.tensor([0.5, -1, 1.5, -1.5])
    drafts = draft_logits.softmax(1).multinomial(count, True, generator=torch.Generator().manual_seed(0)).T.tolist()
    each = [
        SamplingParams(4, 1.0, seed=seed, draft_tokens=draft, draft_logits=draft_logits)
        for seed, draft in enumerate(drafts)
    ]
    drafter = UserProvidedDecodingConfig(max_draft_len=4).build(target.source.spec)
    options = {"verifier": RejectionSampling(), "draft_limit": lambda _: 1, "max_batch_size": 500, "max_seq_len": 8}
    done = tiny.decode(target, drafter, [prompt] * count, each, **options)
    assert sum(r.acceptance.drafts == 2 for r in done) > count / 5
    seen = Counter(tuple(r.reply) for r in done)
    assert stats.chisquare([seen[*reply] for reply in replies.tolist()], (exact * count).tolist()).pvalue > 1e-3


@pytest.mark.parametrize(("emitted", "low", "high"), [([7, 7, 7, 7], 0.95, 1), ([8], 0, 0.25)])
def test_the_probabilities_follow_the_accuracy_of_earlier_drafts(emitted, low, high, external):
    class Sevens:
        def prepare_draft_tokens(self, scheduled_requests, resource_manager):
            scheduled_requests.generation_requests[0].py_draft_tokens = [7, 7, 7]

    drafter, one = external(drafter=Sevens()), request([200])
    for _ in range(10):
        probabilities = drafted(drafter, one)
        one.tokens += emitted
    assert low < probabilities[7,] < high


def test_the_users_drafter_takes_over_from_a_given_draft_and_its_resources_are_managed(llama, plain, external):
    class Manager:
        def __init__(self):
            self.prepared = set()
            self.freed = []

        def prepare_resources(self, scheduled_requests):
            self.prepared |= {view.request_id for view in scheduled_requests.generation_requests}

        def free_resources(self, view):
            self.freed.append(view.request_id)
            raise RuntimeError("and this harms no request")

    oracle, manager = OracleDrafter(plain), Manager()
    params = [SamplingParams(12, ignore_eos=True, draft_tokens=plain[0].reply[:5]), *[GREEDY] * 4]
    found = tiny.decode(llama, external(drafter=oracle, resource_manager=manager), tiny.PROMPTS, params)
    assert [(r.tokens, r.finish_reason) for r in found] == [(r.tokens, "length") for r in plain]
    assert found[0].acceptance.steps == {6: 1, 4: 1, 2: 1}
    assert oracle.managers == {manager}
    assert sorted(manager.freed) == sorted(manager.prepared) == list(range(5))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: [1] * 7, "gave 7 tokens, and max_draft_len is 6"),
        (lambda: [1, 300], "the id 300, and the model's are 0 to 299"),
        (lambda: [-1], "the id -1"),
        (lambda: [1.5], "not token ids"),
        (lambda: 4, "not token ids"),
        (lambda: 1 / 0, "division by zero"),
    ],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_faulty_draft_ends_its_request_and_the_others_go_on(fault, message, overlap, llama, plain, external):
    drafter = external(drafter=OracleDrafter(plain, fault))
    engine = Engine(llama, drafter, EngineConfig(overlap=overlap))
    requests = [engine.request(prompt, GREEDY) for prompt in tiny.PROMPTS]
    assert len(list(engine.complete(requests))) == 5
    failed = requests.pop(1)
    assert failed.finish_reason == "error"
    assert message in str(failed.error)
    assert [r.tokens for r in requests] == [r.tokens for r in (plain[0], *plain[2:])]
    assert tiny.acceptance(requests).length > 3
    assert not (drafter.states or drafter.user.views or failed.pages)


@pytest.mark.parametrize("options", [{"drafter": "ngram"}, {"drafter": OracleDrafter}, {"resource_manager": object()}])
def test_bad_settings_are_named(options, external):
    with pytest.raises(InputError, match=f"^{next(iter(options))}"):
        external(**options)


@pytest.mark.parametrize("n", [1, 2])
def test_several_replies_do_not_share_one_sampled_draft(n, llama_folder):
    params = SamplingParams(2, 1.0, n=n, draft_tokens=[5], draft_logits=torch.zeros(1, tiny.VOCAB_SIZE))
    with LLM(llama_folder, speculative_config=UserProvidedDecodingConfig(max_draft_len=1)) as llm:
        requests = llm.engine_thread.prepare([7], params).requests
    assert [request.params.draft_logits is not None for request in requests] == [n == 1] * n
