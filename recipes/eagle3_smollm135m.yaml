# The quick start: an EAGLE-3 head for a small chat model, from no data at all, on two CPU cores.
# `python -m trainer fit --help` explains every key.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

head:
  taps: [15, 27, 30]
  draft_vocab_size: 4096

tree:
  depth: 4
  top_k: 3
  tokens: 11

data:
  chats: 1000
  max_length: 512
  max_prompt_tokens: 96
  max_reply_tokens: 160

train:
  epochs: 3
  batch_tokens: 2048
  depth: 2
  lr: 3e-3
  feature_cache_gib: 2
  checkpoint_steps: 50

validation:
  prompts: 16
  max_tokens: 96
  times: 3
