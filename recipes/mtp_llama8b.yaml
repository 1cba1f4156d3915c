# An MTP head trained from scratch for Llama-3.1-8B-Instruct with FastMTP's loss, on one 80 GB GPU.
base: base/llama8b.yaml

head:
  kind: mtp
  draft_vocab_size: 32000

tree:
  depth: 3
  top_k: 8
  tokens: 31

loss:
  kl: 0
  ce: 1
  depth_decay: 0.6

train:
  epochs: 3
  depth: 3
  # FastMTP's 5e-5 is for a module that is already trained. This is our EAGLE-3 rate, for Muon.
  lr: 5e-4
