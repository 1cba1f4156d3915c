base: base/smollm135m.yaml
head:
  kind: medusa
  depth: 3
