# The quick start: an EAGLE-3.1 head, the kind that accepts most.
base: base/smollm135m.yaml

head:
  kind: eagle3
  # Tap 0 lets the head copy from its context from the first step, and 30 is the final state.
  # For another target, keep 0 and its number of layers, with two between them.
  taps: [0, 15, 27, 30]
  norm_output: true

train:
  # A head that is unrolled once drafts the third token nearly as well, and trains a quarter faster.
  depth: 2
