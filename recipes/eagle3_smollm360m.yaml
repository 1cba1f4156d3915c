# The quick start, for the next size of SmolLM2.
base: eagle3_smollm135m.yaml

target:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
