# An EAGLE-3 head for Llama-3.3-70B-Instruct. Four 80 GB GPUs share one copy of the target, so a node of eight
# holds two. The model is gated: ask for access on its Hub page, then run `hf auth login`.
base: eagle3_llama8b.yaml

target:
  model: meta-llama/Llama-3.3-70B-Instruct
  tensor_parallel: 4

head:
  # The paper's rule for 80 layers.
  taps: [2, 40, 77]

train:
  # Without this, a batch leaves no memory to spare beside a quarter of the target.
  checkpoint_activations: true
