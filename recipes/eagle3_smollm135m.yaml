# The quick start: an EAGLE-3.1 head, the kind with the highest acceptance length.
base: base/smollm135m.yaml

head:
  kind: eagle3
  norm_output: true

train:
  # With two depths trained, the third is drafted nearly as well, in three quarters of the time.
  depth: 2
