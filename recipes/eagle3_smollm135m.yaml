# The quick start: an EAGLE-3.1 head, sized to gain the most from a few minutes of training.
# `python -m benchmarks.levers` measures what each of these choices is worth.
base: base/smollm135m.yaml

head:
  kind: eagle3
  norm_output: true
  # A head can learn little of the language in minutes, but it can copy from its context. One wide attention head does
  # that, and the large RoPE base lets it match tokens at any distance.
  attention_heads: 2
  head_dim: 256
  rope_theta: 1e9
  intermediate_size: 768
  # Copying is of use only for tokens that the head can draft.
  draft_vocab_size: 16384

tree:
  depth: 4

loss:
  vocabulary: 3072

data:
  invent: tasks
  precision: fastest
  chats: 1300
  max_length: 1024
  max_prompt_tokens: 200
  max_reply_tokens: 128

train:
  epochs: 2
  # The fourth depth is drafted nearly as well without training.
  depth: 3
  lr: 5e-3
  freeze_output: true
  muon_rows: 256
  # This is only a limit, with room for `--minutes 60`. The 1,300 chats take under 2 GiB of disk.
  feature_cache_gib: 40
