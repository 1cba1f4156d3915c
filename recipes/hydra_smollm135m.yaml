base: base/smollm135m.yaml
head:
  kind: hydra
  depth: 3
