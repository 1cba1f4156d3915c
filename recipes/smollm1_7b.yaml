# Distils SmolLM2-135M-Instruct into a draft model for SmolLM2-1.7B-Instruct, in an hour on two CPU cores.
# A pretrained model starts far ahead of where a new head gets in that time.
minutes: 60

target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

head:
  kind: draft_model
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # The whole vocabulary would be a fifth of the weights that each draft token reads.
  draft_vocab_size: 24576

tree:
  depth: 8
  top_k: 4
  tokens: 15

loss:
  vocabulary: 6144

data:
  invent: tasks
  precision: fastest
  max_length: 640
  max_prompt_tokens: 200
  max_reply_tokens: 160
  # This target's KV cache takes 192 KiB a token in 16 bits.
  batch_size: 48

train:
  batch_tokens: 1024
  # Muon's step would take as long as the rest of a step, and pretrained weights need only small changes.
  optimizer: adamw
  lr: 3e-4
  freeze_output: true
  feature_cache_gib: 16
  checkpoint_steps: 100

validation:
  prompts: 16
  max_tokens: 96
  times: 3
  timed_prompts: 2
