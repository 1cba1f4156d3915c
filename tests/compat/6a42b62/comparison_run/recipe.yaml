target:
  model: target
  dtype: float32
  adapter: null
  gpus: 1
data:
  path: null
  subset: null
  split: train
  rows: null
  mix: null
  skip_bad_rows: false
  chats: 28
  replies: target
  temperature: 0.0
  max_length: 192
  max_prompt_tokens: 4
  max_reply_tokens: 24
  batch_size: 144
  server: null
  server_model: null
train:
  epochs: 10
  batch_tokens: 192
  accumulate: 1
  max_gradient_norm: 1.0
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
heads:
  medusa:
    head:
      kind: medusa
      draft_vocab_size: 64
      depth: 3
      blocks: 1
      own_lm_head: true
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
      depth: null
      anchor_stride: 1
      optimizer: muon
      lr: 0.02
      momentum: 0.7
      warm_start: null
    export: null
  hydra:
    head:
      kind: hydra
      draft_vocab_size: 64
      depth: 3
      blocks: 1
      prefix_attention: false
      bias: false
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
      depth: null
      anchor_stride: 1
      optimizer: muon
      lr: 0.006
      momentum: 0.7
      warm_start: null
    export: null
  eagle:
    head:
      kind: eagle
      draft_vocab_size: 64
      bias: false
      qkv_bias: false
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
      depth: 2
      anchor_stride: 1
      optimizer: muon
      lr: 0.006
      momentum: 0.7
      warm_start: null
    export: null
  eagle3:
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
      depth: 2
      anchor_stride: 1
      optimizer: muon
      lr: 0.006
      momentum: 0.7
      warm_start: null
    export: null
  mtp:
    head:
      kind: mtp
      draft_vocab_size: 64
      native: false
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
      depth: 2
      anchor_stride: 1
      optimizer: muon
      lr: 0.006
      momentum: 0.7
      warm_start: null
    export: null
  dflash:
    head:
      kind: dflash
      draft_vocab_size: 64
      taps: null
      layers: 1
      block_size: 4
      mask_token_id: null
      own_lm_head: false
      anchor_predicts: false
      markov_rank: 0
      confidence: false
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
      depth: null
      anchor_stride: 2
      optimizer: muon
      lr: 0.012
      momentum: 0.7
      warm_start: null
    export: null
  dspark:
    head:
      kind: dflash
      draft_vocab_size: 64
      taps: null
      layers: 1
      block_size: 3
      mask_token_id: null
      own_lm_head: false
      anchor_predicts: true
      markov_rank: 8
      confidence: false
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
      depth: null
      anchor_stride: 2
      optimizer: muon
      lr: 0.012
      momentum: 0.7
      warm_start: null
    export: null
