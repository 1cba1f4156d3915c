# An MTP module from nothing, with one set of weights for all depths.
base: base/smollm135m.yaml

head:
  kind: mtp

train:
  depth: 2
