"""Each row of a pass gives what its own path gives as a plain text, and a commit leaves the state after that text."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from decode.kv_cache.recurrent_store import RecurrentLayout, RecurrentShape, RecurrentStore
from spec_kernels import AttentionMetadata
from spec_kernels.inference.recurrent.convolution import ConvWeights, causal_conv
from spec_kernels.inference.recurrent.gated_norm import gated_rms_norm
from spec_kernels.inference.recurrent.metadata import NO_PARENT, NO_SLOT, AcceptedPaths, RecurrentMetadata
from spec_kernels.inference.recurrent.scan import ScanWeights, recurrent_scan
from tests.support import tiny

HEADS, KEY_HEADS, KEY_WIDTH = 4, 2, 12
TIME_STEP_LIMITS = 0.05, 2.0
# A chunk from a zero state, a tree after slot 2, and a lone root after slot 0.
PARENTS = [-1, 0, 1, 2, -1, 4, 4, 5, 6, 5, 9, 10, -1]
SLOTS = [NO_SLOT] * 4 + [2] * 8 + [0]


class Layer:
    """Holds the random inputs of a convolution and the scan after it, and computes a path by the papers' formulas."""

    def __init__(self, is_delta_rule, value_width, device):
        torch.manual_seed(0)
        self.device = device
        self.parts = [KEY_HEADS * KEY_WIDTH, KEY_HEADS * KEY_WIDTH, HEADS * value_width]
        shape = RecurrentShape(sum(self.parts), 3, HEADS, KEY_HEADS, KEY_WIDTH, value_width)
        self.store = RecurrentStore(RecurrentLayout(shape, [device] * 2, torch.float32), num_slots=4)
        self.store.reserve(len(PARENTS))
        for tensor in self.store.runs[0].scan_record:  # Only the second layer runs, and a commit covers both.
            tensor.zero_()
        self.history, self.states = (tensor.normal_()[1].clone() for tensor in self.store.runs[0][:2])
        with torch.device(device):
            self.inputs = torch.randn(len(PARENTS), shape.channels + 16)[:, 16:]
            self.time_steps = 2 * torch.randn(len(PARENTS), HEADS)
            self.betas = torch.randn(len(PARENTS), HEADS) if is_delta_rule else None
            self.conv = ConvWeights(torch.randn(4, shape.channels) / 2, torch.randn(shape.channels), True)
            rates = -torch.tensor([1e-3, 0.3, 4, 200])
            self.weights = ScanWeights(rates, torch.randn(HEADS), torch.randn(HEADS), TIME_STEP_LIMITS)

    def run(self, rows=slice(None), parents=PARENTS, slots=SLOTS):
        metadata = RecurrentMetadata(torch.tensor(parents), torch.tensor(slots), reach=8).to(self.device)
        history, states, conv_record, scan_record = self.store.layers[1]
        parts = causal_conv(self.inputs[rows], self.conv, metadata, history, conv_record).split(self.parts, dim=1)
        betas = None if self.betas is None else self.betas[rows]
        return recurrent_scan(*parts, self.time_steps[rows], betas, self.weights, metadata, states, scan_record)

    def commit(self, paths, sources, destinations):
        lengths = torch.tensor(list(map(len, paths)))
        rows = torch.tensor([row for path in paths for row in path])
        slots = torch.tensor(sources), torch.tensor(destinations)
        self.store.commit(AcceptedPaths(rows, lengths.cumsum(0) - lengths, lengths, *slots, int(lengths.max())))

    def expected(self, path):
        """Returns the output at the path's end, and the history and the state after it."""
        slot = SLOTS[path[0]]
        history, state = (tensor[slot] * (slot != NO_SLOT) for tensor in (self.history, self.states))
        for row in path:
            window = torch.cat([history, self.inputs[row, None]])
            history = window[1:]
            queries, keys, values = F.silu((window * self.conv.taps).sum(0) + self.conv.bias).split(self.parts)
            queries, keys = (x.view(KEY_HEADS, -1).repeat_interleave(HEADS // KEY_HEADS, 0) for x in (queries, keys))
            values = values.view(HEADS, -1)
            time_steps = F.softplus(self.time_steps[row] + self.weights.time_step_bias).clamp(*TIME_STEP_LIMITS)
            state = state * (self.weights.rates * time_steps).exp()[:, None, None]
            update = time_steps[:, None] * values
            if self.betas is not None:
                queries, keys = F.normalize(queries) / KEY_WIDTH**0.5, F.normalize(keys)
                update = self.betas[row, :, None].sigmoid() * (values - torch.einsum("hk,hkv->hv", keys, state))
            state = state + torch.einsum("hk,hv->hkv", keys, update)
        out = torch.einsum("hk,hkv->hv", queries, state) + self.weights.skip[:, None] * values
        return out.flatten(), history, state


def path_to(row):
    return [] if row == NO_PARENT else [*path_to(PARENTS[row]), row]


def check_pass_and_commit(layer):
    found = layer.run()
    expected = torch.stack([layer.expected(path_to(row))[0] for row in range(len(PARENTS))])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    history, states, *_ = layer.store.layers[1]
    assert torch.equal(history, layer.history) and torch.equal(states, layer.states)

    paths = {1: path_to(1), 2: path_to(11), 3: path_to(12), 0: []}
    layer.commit(paths.values(), [NO_SLOT, 2, 0, 0], list(paths))
    for slot, path in paths.items():
        after = layer.expected(path)[1:] if path else (layer.history[slot], layer.states[slot])
        torch.testing.assert_close((history[slot], states[slot]), after, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("is_delta_rule", "value_width"), [(True, 48), (False, 16)])
def test_a_pass_and_its_commit(is_delta_rule, value_width, any_device):
    check_pass_and_commit(Layer(is_delta_rule, value_width, any_device))


@pytest.mark.parametrize("value_width", [16, 128])
def test_each_instruction_set(value_width, c_kernels):
    check_pass_and_commit(Layer(True, value_width, torch.device("cpu")))


def test_a_long_chunk_ends_where_the_next_text_begins(any_device):
    torch.manual_seed(0)
    store = RecurrentStore(RecurrentLayout(RecurrentShape(48, 3, 1, 1, 16, 16), [any_device], torch.float32), 1)
    store.reserve(70)
    metadata = RecurrentMetadata.of_texts(torch.arange(70, device=any_device) % 65)
    ones = torch.ones(70, 16, device=any_device)
    # Without a decay, and with time steps of 1, each row adds 16 to the output.
    weights = ScanWeights(*torch.zeros(3, 1, device=any_device), time_step_limits=(1.0, 1.0))
    _, states, _, record = store.layers[0]
    found = recurrent_scan(ones, ones, ones, ones[:, :1], None, weights, metadata, states, record)
    assert found[:, 0].tolist() == [16 * (1 + row % 65) for row in range(70)]


def test_a_node_has_the_bits_of_plain_decoding_on_a_cpu(c_kernels):
    layer = Layer(True, 64, torch.device("cpu"))
    in_tree = layer.run()
    for row in path_to(11):
        assert torch.equal(layer.run(slice(row, row + 1), [NO_PARENT], [2])[0], in_tree[row])
        layer.commit([[0]], [2], [2])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes with NumPy.
def test_nan_reaches_only_the_descendants_of_its_node(any_device):
    layer = Layer(True, 16, any_device)
    layer.inputs[6] = torch.nan
    for tensor in layer.store.layers[1][:2]:
        tensor[[1, 3]] = torch.nan  # No row reads these slots.
    assert layer.run().isnan().any(dim=1).nonzero().flatten().tolist() == [6, 8]


@pytest.mark.parametrize("gates_first", [False, True])
def test_the_gated_norm(gates_first, any_device):
    torch.manual_seed(0)
    x, gates, weight = (torch.randn(size, device=any_device) for size in [(3, 96), (3, 112), (2, 48)])
    gates = 20 * gates[:, 16:]
    gated = (x * F.silu(gates)).view(3, 2, 48)
    measured = gated if gates_first else x.view(3, 2, 48)
    expected = weight * gated / (measured.square().mean(2, keepdim=True) + 0.01).sqrt()
    torch.testing.assert_close(gated_rms_norm(x, gates, weight, 0.01, gates_first), expected.flatten(1))


def test_the_links_of_a_pass_with_a_chunk_a_tree_and_padding():
    tree = tiny.random_tree(1, 5, 10, torch.Generator().manual_seed(0))
    ancestors = torch.zeros(14, 5, dtype=torch.bool)
    ancestors[7:12] = tree.ancestors[0]
    context_lens, starts = torch.tensor([0, 9, 0]), torch.tensor([0, 7, 12, 12])
    attention = AttentionMetadata(torch.ones(3, 4).long(), 8, context_lens, starts, torch.zeros(14), 7, ancestors)
    links = RecurrentMetadata.of_pass(attention, torch.tensor([4, 2, 5]))
    assert links.parents.tolist() == [*range(-1, 6), -1, *(7 + tree.parents[0, 1:]).tolist(), -1, -1]
    assert links.slots.tolist() == [NO_SLOT] * 7 + [2] * 5 + [NO_SLOT] * 2
    causal = RecurrentMetadata.of_pass(replace(attention, ancestors=None), torch.tensor([4, 2, 5]))
    assert causal.parents.tolist() == [*range(-1, 6), -1, *range(7, 11), -1, -1]
