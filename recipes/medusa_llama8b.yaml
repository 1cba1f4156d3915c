# Medusa-1 for Llama-3.1-8B-Instruct with the authors' settings, on one 80 GB GPU.
base: base/llama8b.yaml

head:
  kind: medusa
  depth: 4
  # The authors also publish heads that train a copy for each depth. Here those would be 2.1B weights.
  own_lm_head: false

tree:
  depth: 4
  top_k: 10
  tokens: 63
  # The paper's kind of tree. A dynamic one gives a higher acceptance length with the same weights.
  static: true

loss:
  kl: 0
  ce: 1
  depth_decay: 0.8

train:
  optimizer: adamw
  lr: 1e-3
