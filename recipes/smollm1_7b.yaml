# Distils SmolLM2-135M-Instruct into a draft model for SmolLM2-1.7B-Instruct, in an hour on two CPU cores.
# A pretrained model starts far ahead of where a new head gets in that time.
minutes: 60

target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct

head:
  kind: draft_model
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # It keeps its whole vocabulary. Half of it would save a tenth of the drafting time, and accept 7% fewer tokens.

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
  # Pretrained weights need only small changes. Muon lowered the held-out loss further than AdamW did.
  lr: 1e-4
  muon_rows: 192
  freeze_output: true
  feature_cache_gib: 16
  checkpoint_steps: 100

validation:
  prompts: 16
  max_tokens: 96
  times: 3
  timed_prompts: 2
