# The model is gated: ask for access on its Hub page, then run `hf auth login`.
base: gpu.yaml

target:
  model: meta-llama/Llama-3.1-8B-Instruct
