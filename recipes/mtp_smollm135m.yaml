# An MTP module trained from scratch, with one set of weights for all depths.
base: base/smollm135m.yaml

head:
  kind: mtp

train:
  depth: 2
