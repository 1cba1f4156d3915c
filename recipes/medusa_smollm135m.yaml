# Medusa: the cheapest head to train and to run. For the paper's static tree, set tree.static to true.
base: base/smollm135m.yaml

head:
  kind: medusa
  depth: 3
  # With a small draft vocabulary, a matrix for each depth costs little.
  own_lm_head: true

train:
  # Its blocks are initialised to 0, so they need a high learning rate.
  lr: 2e-2
