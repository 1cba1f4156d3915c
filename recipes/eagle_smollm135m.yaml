# EAGLE-1, which with this dynamic tree is EAGLE-2.
# The paper adds `loss.features`, which has not helped in our short runs.
base: base/smollm135m.yaml

head:
  kind: eagle

train:
  depth: 2
