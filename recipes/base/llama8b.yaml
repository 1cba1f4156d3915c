# The model is gated: ask for access on its Hub page, then run `hf auth login`.
base: gpu.yaml

target:
  model: meta-llama/Llama-3.1-8B-Instruct

data:
  # The target answers a chat's turns in order. They then share one sample, and training reads each turn once.
  history: target
