# An EAGLE-3 head for Qwen3-8B, on one 80 GB GPU.
base: eagle3_llama8b.yaml

target:
  model: Qwen/Qwen3-8B

data:
  # Qwen3's template drops the thinking of earlier turns, so they could not share a sample.
  history: data

head:
  # The paper's choice for 36 layers.
  taps: [2, 18, 33]
