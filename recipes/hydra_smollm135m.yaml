# Hydra: no attention, so a draft costs the same in any context.
# For Hydra++, set head.blocks to 4 and head.prefix_attention to true.
base: base/smollm135m.yaml

head:
  kind: hydra
  depth: 3
