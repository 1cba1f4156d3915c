# What `learn` uses without --recipe. The target is the recording's, and a warm start brings its own head and tree.

# This is the quick start's head, which can copy from its context before it has been trained.
head:
  kind: eagle3
  norm_output: true
  attention_heads: 2
  head_dim: 256
  rope_theta: 1e9
  intermediate_size: 768
  draft_vocab_size: 16384

tree:
  depth: 4
  top_k: 4
  tokens: 7

loss:
  vocabulary: 3072

train:
  batch_tokens: 2048
  depth: 3
  lr: 3e-3
  momentum: 0.7
  freeze_output: true
  muon_rows: 256
