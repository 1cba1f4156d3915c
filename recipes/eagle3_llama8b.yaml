# An EAGLE-3 head for Llama-3.1-8B-Instruct, on one or more GPUs of 40 GB or larger.
base: base/llama8b.yaml

head:
  kind: eagle3
  # The inputs of these layers: the paper's choice for 32.
  taps: [2, 16, 29]
  # A smaller vocabulary drafts faster, but tokens outside it are never drafted.
  # Raise it for multilingual text.
  draft_vocab_size: 32000

# A GPU verifies dozens of tokens for the price of one; for large batches, serve with a short chain.
tree:
  depth: 7
  top_k: 8
  tokens: 59

train:
  depth: 7
  # For Muon, which learns far faster in our runs. The authors use AdamW, at 5e-5 to 6e-4.
  lr: 5e-4
  # Strips take about a quarter of the FLOPs that Muon needs for whole matrices, and hardly changed the acceptance of a
  # small head.
  muon_rows: 1024
