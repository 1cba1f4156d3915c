# Hydra++ for Llama-3.1-8B-Instruct with the authors' settings, but no dropout, on one 80 GB GPU.
base: base/llama8b.yaml

head:
  kind: hydra
  depth: 4
  blocks: 4
  prefix_attention: true
  # Each depth trains its own output matrix. The authors' target had a vocabulary of this size.
  draft_vocab_size: 32000

tree:
  depth: 4
  top_k: 10
  tokens: 63
  static: true

loss:
  depth_decay: 1

train:
  epochs: 10
  optimizer: adamw
  lr: 5e-4
