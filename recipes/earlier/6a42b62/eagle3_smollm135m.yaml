# The quick start as release 6a42b62 shipped it. A run that it began resumes with this.
base: base/smollm135m.yaml

head:
  kind: eagle3
  norm_output: true

train:
  depth: 2
