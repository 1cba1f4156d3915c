# DFlash, cut down to what a CPU can afford. Its tree is DDTree's.
base: base/smollm135m.yaml

head:
  kind: dflash
  layers: 1
  # The last token, and a mask for each of the tree's three depths.
  block_size: 4

train:
  # Each block costs four rows, and neighbouring blocks give much the same training signal.
  anchor_stride: 2
  lr: 1.2e-2
