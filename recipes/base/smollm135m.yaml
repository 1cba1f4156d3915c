# What the SmolLM2 recipes share: a small chat model, no data at all, and two CPU cores.
# `headstart fit --help` explains every key.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

head:
  # So little data teaches only the frequent tokens. Raise it with data.chats.
  draft_vocab_size: 4096

# The tree that is validated, saved with the head and served by default. A CPU spends time on every token
# that it verifies, so a small tree is fastest there. On a GPU, try top_k 8 and 47 tokens.
tree:
  depth: 3
  top_k: 4
  tokens: 7

data:
  # With no `path`, the target generates this many prompts and answers them. More chats are the
  # surest way to a better head, and take half of the run's time.
  chats: 800
  max_length: 512
  max_prompt_tokens: 96
  max_reply_tokens: 160

train:
  epochs: 3
  batch_tokens: 2048
  # Both suit a run of only a few hundred steps.
  lr: 6e-3
  momentum: 0.7
  # On disk. The 800 chats take under 1 GiB.
  feature_cache_gib: 16
  checkpoint_steps: 50

validation:
  prompts: 16
  max_tokens: 96
  times: 5
