# Trains every kind of head on one small model, sharing its forward pass. The run ends with a table and a plot.
# `--heads.NAME null` leaves one out, and `--target.model` names your own.
base: base/smollm135m.yaml

# Each takes its head, tree, loss and optimizer from its own recipe. The data and the batches are shared.
heads:
  medusa: {base: medusa_smollm135m.yaml}
  hydra: {base: hydra_smollm135m.yaml}
  eagle: {base: eagle_smollm135m.yaml}
  # Like the others, this has the target's sizes and the shared vocabulary. The quick start's head is better.
  eagle3: {head: {kind: eagle3, norm_output: true}, train: {depth: 2}}
  mtp: {base: mtp_smollm135m.yaml}
  dflash: {base: dflash_smollm135m.yaml}
  dspark: {base: dspark_smollm135m.yaml}

data:
  chats: 1536

train:
  epochs: 2

validation:
  prompts: 48
