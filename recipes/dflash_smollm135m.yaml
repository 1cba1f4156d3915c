# DFlash, cut down to what a CPU can afford. Its tree is DDTree's.
base: base/smollm135m.yaml

head:
  kind: dflash
  layers: 1
  # The last token, and a mask for each of the tree's three depths.
  block_size: 4

train:
  # A block costs four rows, and its neighbour teaches much the same.
  anchor_stride: 2
  lr: 1.2e-2
