# An EAGLE-3 head that llama.cpp can run. The run ends by exporting it, and prints the llama-server command.
base: base/smollm135m.yaml

head:
  kind: eagle3
  # llama.cpp takes exactly three taps. These are the default four without tap 1, which helps only with fc_norm.
  taps: [15, 27, 29]
  # llama.cpp has no norm for each tap, only this one over all three together.
  fc_norm: false
  norm_before_fc: true

train:
  # With two depths trained, the third is drafted nearly as well, in three quarters of the time.
  depth: 2

export: gguf
