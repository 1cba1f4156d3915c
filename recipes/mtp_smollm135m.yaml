base: base/smollm135m.yaml
head:
  kind: mtp
train:
  depth: 2
