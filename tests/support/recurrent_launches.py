"""Launches the kernels of recurrent layers on meta tensors, at the shapes of released models."""

import torch

from spec_kernels.inference.recurrent.convolution import ConvWeights, causal_conv, commit_history
from spec_kernels.inference.recurrent.gated_norm import gated_rms_norm
from spec_kernels.inference.recurrent.metadata import AcceptedPaths, RecurrentMetadata
from spec_kernels.inference.recurrent.scan import NUM_GATES, ScanRecord, ScanWeights, commit_states, recurrent_scan

QWEN_3_5_9B = {"heads": 32, "key_heads": 16, "key_width": 128, "value_width": 128, "norm_groups": 32}
NEMOTRON_H_8B = {"heads": 128, "key_heads": 8, "key_width": 128, "value_width": 64, "norm_groups": 8}
GRANITE_4_SMALL = NEMOTRON_H_8B | {"key_heads": 1, "norm_groups": 1}


def launch_recurrent(rows, batch, offset, heads, key_heads, key_width, value_width, norm_groups):
    """A step's inputs begin `offset` elements into their memory."""

    def empty(*size, dtype=torch.bfloat16):
        return torch.empty(size, dtype=dtype, device="meta")

    def floats(*size):
        return empty(*size, dtype=torch.float32)

    def ints(size):
        return empty(offset + size, dtype=torch.int64)[offset:]

    is_delta_rule = norm_groups == heads
    parts = [key_heads * key_width, key_heads * key_width, heads * value_width]
    channels = sum(parts)
    history, states = empty(2, batch, 3, channels), floats(2, batch, heads, key_width, value_width)
    conv_record = empty(2, rows, channels)
    record = ScanRecord(empty(2, rows, parts[0]), empty(2, rows, parts[2]), floats(2, rows, heads, NUM_GATES))
    metadata = RecurrentMetadata(ints(rows), ints(rows))
    projected = empty(rows, channels + parts[2] + 2 * heads)
    inputs, gates, time_steps, betas = projected.split([channels, parts[2], heads, heads], dim=1)
    conv_weights = ConvWeights(floats(4, channels), floats(channels), True)
    convolved = causal_conv(inputs, conv_weights, metadata, history[1], conv_record[1])
    scanned = recurrent_scan(
        *convolved.split(parts, dim=1),
        time_steps,
        betas if is_delta_rule else None,
        ScanWeights(floats(heads), floats(heads), floats(heads)),
        metadata,
        states[1],
        ScanRecord(*(tensor[1] for tensor in record)),
    )
    gated_rms_norm(scanned, gates, floats(norm_groups, parts[2] // norm_groups), 1e-6, not is_delta_rule)
    paths = AcceptedPaths(ints(rows), ints(batch), ints(batch), ints(batch), ints(batch), rows)
    commit_history(history, conv_record, paths)
    commit_states(states, record, paths)
