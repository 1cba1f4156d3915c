base: base/smollm135m.yaml
head:
  kind: dflash
  taps: [15, 27, 30]
  layers: 1
  block_size: 4
train:
  anchor_stride: 2
