base: base/smollm135m.yaml
head:
  kind: eagle
train:
  depth: 2
