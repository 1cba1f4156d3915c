base: base/smollm135m.yaml
head:
  kind: eagle3
  taps: [15, 27, 30]
train:
  depth: 2
