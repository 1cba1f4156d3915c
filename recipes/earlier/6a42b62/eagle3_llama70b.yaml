# An EAGLE-3 head for Llama-3.3-70B-Instruct. Each rank spreads the target over four 80 GB GPUs, so a node of
# eight runs two ranks. The model is gated: ask for access on its Hub page, then run `hf auth login`.
base: eagle3_llama8b.yaml

target:
  model: meta-llama/Llama-3.3-70B-Instruct
  gpus: 4

head:
  # The paper's rule for 80 layers.
  taps: [2, 40, 77]
