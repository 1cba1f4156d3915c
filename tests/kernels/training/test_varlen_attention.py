"""Tests variable-length attention and its gradients."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from spec_kernels import AttentionOptions
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention

reference = varlen_attention.__wrapped__
# A sequence is given as its length, with a chain at every row, or as its length and the positions of its chains.
SPARSE = [(9, []), (150, [0, 3, *range(120, 150)]), (140, []), (20, [4, 5, 11]), (3, [])]
CASES = {
    "causal": {"sequences": [5, 1, 70]},
    "causal, with whole tiles seen": {"sequences": [3, 270], "heads": (1, 1)},
    "one row": {"sequences": [1]},
    "window": {"sequences": [4, 150], "window": 9, "heads": (2, 1)},
    "window wider than a tile": {"sequences": [220], "window": 140, "heads": (2, 1)},
    "window that skips keys": {"sequences": SPARSE, "own": 2, "window": 5, "heads": (2, 1)},
    "soft cap": {"sequences": [20, 30], "softcap": 1.5},
    "soft cap and window on own keys": {"sequences": [(30, [2, 29])], "block": 2, "own": 3, "softcap": 2, "window": 4},
    "narrow values": {"sequences": [40, 9], "widths": (192, 128), "heads": (2, 2)},
    "odd widths": {"sequences": [9, 20], "own": 2, "widths": (21, 80)},
    "second pass": {"sequences": SPARSE, "own": 1, "heads": (4, 1)},
    "eighth pass": {"sequences": SPARSE, "own": 7, "heads": (4, 1), "widths": (128, 128)},
    "blocks": {"sequences": [(140, [0, 64, 127, 128, 139]), (5, []), (9, [1, 2, 7, 8])], "block": 16, "own": 16},
    "odd blocks": {"sequences": SPARSE, "block": 3, "own": 5, "heads": (3, 1)},
    "one chain": {"sequences": [(40, [33])], "block": 5, "own": 5},
}


def make_inputs(
    sequences, block=1, own=0, window=None, softcap=None, heads=(6, 2), widths=(16, 16), to=("cpu", torch.float64)
):
    torch.manual_seed(0)
    rows, positions = zip(
        *((sequence, range(sequence)) if isinstance(sequence, int) else sequence for sequence in sequences), strict=True
    )
    starts = torch.tensor([sum(rows[:i]) for i, sequence in enumerate(positions) for _ in sequence], device=to[0])
    anchors = starts + starts.new_tensor([position for sequence in positions for position in sequence])
    metadata = VarlenMetadata(rows, [len(sequence) for sequence in positions], starts, anchors)
    chains = len(anchors)

    def randn(*size):
        return torch.randn(size).to(*to)

    # Each input has different strides.
    inputs = [
        randn(chains * block, heads[0], widths[0]).transpose(0, 1),
        randn(heads[1], sum(rows), widths[0]),
        randn(sum(rows), heads[1], widths[1] + 16)[..., 16:].transpose(0, 1),
    ]
    if own:
        inputs.append(randn(chains, own, heads[1], widths[0]).permute(2, 0, 1, 3))
        inputs.append(randn(widths[1], heads[1], chains, own).permute(1, 2, 3, 0))
    return inputs, metadata, window, softcap


def run(attention, inputs, metadata, window, softcap, with_grads=True):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = attention(
        *inputs[:3], metadata, AttentionOptions(inputs[0].shape[2] ** -0.5, window, softcap), tuple(inputs[3:]) or None
    )
    out_grad = torch.randn(out.shape[::-1], generator=torch.Generator().manual_seed(1)).to(out).permute(2, 1, 0)
    return [out, *(torch.autograd.grad(out, inputs, out_grad) if with_grads else ())]


def with_a_mask(queries, keys, values, metadata, options, own):
    scale = options.scale
    window = options.window
    softcap = options.softcap
    chains = torch.arange(len(metadata.anchors))
    rows = torch.arange(keys.shape[1])
    mask = (metadata.starts[:, None] <= rows) & (rows <= metadata.anchors[:, None])
    if window:
        mask &= metadata.anchors[:, None] - rows < window
    if own:
        mask = torch.cat([mask, chains[:, None] == chains.repeat_interleave(own[0].shape[2])], dim=1)
        keys, values = (torch.cat([x, y.flatten(1, 2)], dim=1) for x, y in zip((keys, values), own, strict=True))
    mask = mask.repeat_interleave(queries.shape[1] // len(chains), dim=0)
    keys, values = (x.repeat_interleave(len(queries) // len(x), dim=0) for x in (keys, values))
    if softcap:  # SDPA has no cap, but adds a float mask to the scores
        scores = queries @ keys.mT * scale
        mask = torch.where(mask, softcap * torch.tanh(scores / softcap) - scores, -torch.inf)
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale).transpose(0, 1)


@pytest.mark.parametrize("case", CASES)
def test_reference_equals_sdpa_with_a_mask(case):
    args = make_inputs(**CASES[case])
    torch.testing.assert_close(run(reference, *args), run(with_a_mask, *args), atol=1e-12, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("case", CASES)
def test_kernel_equals_reference(case, dtype, tolerance, kernel_device):
    if dtype == torch.bfloat16 and kernel_device.type == "cpu":
        pytest.skip("Triton's interpreter gets bf16 arithmetic wrong")
    inputs, metadata, window, softcap = make_inputs(**CASES[case], to=(kernel_device, dtype))
    rest = metadata, window, softcap, not softcap
    found = run(varlen_attention, inputs, *rest)
    expected = run(reference, [x.double() for x in inputs], *rest)
    assert all(x.dtype == dtype for x in found)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def test_kernel_takes_scores_that_would_overflow_exp(kernel_device):
    (queries, *inputs), *rest = make_inputs([40, 9], own=2, heads=(2, 1), to=(kernel_device, torch.float32))
    inputs = [queries * 100, *inputs]
    for found, expected in zip(run(varlen_attention, inputs, *rest), run(reference, inputs, *rest), strict=True):
        torch.testing.assert_close(found, expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


def test_kernel_refuses_a_gradient_that_it_lacks(kernel_device):
    with pytest.raises(NotImplementedError, match="no gradient"):
        run(varlen_attention, *make_inputs([5], softcap=5.0, to=(kernel_device, torch.float32)))


@pytest.mark.parametrize("case", ["causal, with whole tiles seen", "eighth pass"])
def test_kernel_equals_reference_with_the_tiles_of_an_h100(case, kernel_device, monkeypatch):
    if kernel_device.type == "cuda":
        pytest.skip("a GPU takes its own tiles")
    monkeypatch.setattr("spec_kernels.training.varlen_attention_tiles_triton.is_hopper", lambda device: True)
    test_kernel_equals_reference(case, torch.float16, 4e-3, kernel_device)


def run_with_sinks(attention, inputs, metadata, window, softcap):
    """Returns the output, and without a window the gradients of the sinks and of the inputs."""
    sinks = torch.linspace(-2, 4, len(inputs[0])).half().to(inputs[0])

    def with_sinks(queries, keys, values, metadata, options, others):
        return attention(queries, keys, values, metadata, replace(options, sinks=others[0]), others[1:] or None)

    return run(with_sinks, [*inputs[:3], sinks, *inputs[3:]], metadata, window, softcap, with_grads=not window)


def with_a_sink_by_hand(queries, keys, values, metadata, options, own):
    """A sink is one more key of each chain. It has no value, and meets the queries in a channel of its own."""
    queries = torch.cat([queries, (options.sinks / options.scale)[:, None, None].expand(-1, queries.shape[1], 1)], 2)
    own_keys, own_values = own or (x.new_zeros(len(x), len(metadata.anchors), 0, x.shape[2]) for x in (keys, values))
    own_keys = F.pad(own_keys, (0, 1, 0, 1))
    own_keys[:, :, -1, -1] = 1
    return with_a_mask(
        queries, F.pad(keys, (0, 1)), values, metadata, options, (own_keys, F.pad(own_values, (0, 0, 0, 1)))
    )


@pytest.mark.parametrize("case", ["causal", "window", "odd blocks"])
def test_sinks_join_the_softmax_in_both_directions(case, kernel_device):
    expected = run_with_sinks(with_a_sink_by_hand, *make_inputs(**CASES[case]))
    torch.testing.assert_close(run_with_sinks(reference, *make_inputs(**CASES[case])), expected, atol=1e-12, rtol=0)
    found = run_with_sinks(varlen_attention, *make_inputs(**CASES[case], to=(kernel_device, torch.float32)))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, check_dtype=False, check_device=False)
