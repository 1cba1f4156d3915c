# An EAGLE-3 head for Qwen3-8B, on one 80 GB GPU.
base: eagle3_llama8b.yaml

target:
  model: Qwen/Qwen3-8B

head:
  # The paper's choice for 36 layers.
  taps: [2, 18, 33]
