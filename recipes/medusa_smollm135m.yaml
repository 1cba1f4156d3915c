# Medusa: the cheapest head to train and to run. For the paper's static tree, set tree.static to true.
base: base/smollm135m.yaml

head:
  kind: medusa
  depth: 3
  # With a small draft vocabulary, a matrix for each depth costs little.
  own_lm_head: true

train:
  # Its blocks start at 0, and have far to go.
  lr: 2e-2
