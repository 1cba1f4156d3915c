# Fine-tunes DeepSeek-V3's own MTP module to draft three tokens, with FastMTP's settings.
# So far it has run on a tiny checkpoint only. The real module has 11 B weights: see mtp_deepseek_671b.yaml.
# To use the module as it is, train nothing: `headstart generate --drafter mtp`.
base: base/gpu.yaml

target:
  model: deepseek-ai/DeepSeek-V3

head:
  kind: mtp
  native: true

tree:
  depth: 3
  top_k: 1
  tokens: 3

loss:
  kl: 0
  ce: 1
  depth_decay: 0.6

train:
  epochs: 3
  depth: 3
  optimizer: adamw
  lr: 5e-5
