# DFlash for Qwen3-8B with the authors' settings, on one 80 GB GPU.
# For DSpark, set these under head: block_size 7, anchor_predicts true, markov_rank 256 and confidence true.
# Then set tree.depth to 7, loss.ce to 0.1 and loss.tv to 1.8.
base: base/gpu.yaml

target:
  model: Qwen/Qwen3-8B

head:
  kind: dflash
  layers: 5
  block_size: 16
  # The outputs of layers 1, 9, 17, 25 and 33.
  taps: [2, 10, 18, 26, 34]
  # The tokenizer never produces this id.
  mask_token_id: 151669

# DDTree. The paper's own draft is a chain: top_k 1 and 15 tokens.
tree:
  depth: 15
  top_k: 16
  tokens: 63

data:
  max_length: 3072

loss:
  kl: 0
  ce: 1
  # exp(-1 / 7)
  depth_decay: 0.867

train:
  epochs: 6
  batch_tokens: 3072
  accumulate: 10
  # 512 blocks in a sample of the full length.
  anchor_stride: 6
  optimizer: adamw
  lr: 6e-4
