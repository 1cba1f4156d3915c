target:
  model: target
  dtype: float32
  adapter: null
  gpus: 1
data:
  path: chats.jsonl
  subset: null
  split: train
  rows: null
  mix: null
  skip_bad_rows: false
  chats: null
  replies: target
  temperature: 0.0
  max_length: 96
  max_prompt_tokens: 96
  max_reply_tokens: 24
  batch_size: 144
  server: null
  server_model: null
head:
  kind: eagle3
  draft_vocab_size: 64
  taps: null
  intermediate_size: null
  fc_norm: true
  norm_output: true
  norm_before_fc: false
  norm_before_residual: false
  qk_norm: false
tree:
  depth: 3
  top_k: 4
  tokens: 7
  static: false
loss:
  kl: 1.0
  ce: 0.0
  tv: 0.0
  lk_alpha: 0.0
  lk_hybrid: 0.0
  features: 0.0
  depth_decay: 0.8
train:
  epochs: 3
  batch_tokens: 96
  accumulate: 1
  depth: 2
  anchor_stride: 1
  optimizer: muon
  lr: 0.006
  momentum: 0.7
  max_gradient_norm: 1.0
  warm_start: null
  feature_cache_gib: 16.0
  checkpoint_activations: false
  compile: false
  checkpoint_steps: 50
validation:
  prompts: 4
  max_tokens: 12
  temperature: 0.0
  times: 5
  timed_prompts: 1
parallel:
  ranks: null
  zero_stage: null
  offload_optimizer: false
  deepspeed_config: null
wandb:
  project: headstart
  name: null
  log_head: false
seed: 0
export: null
