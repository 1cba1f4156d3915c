# DSpark: DFlash, with each draft corrected by the token before it.
base: dflash_smollm135m.yaml

head:
  block_size: 3
  anchor_predicts: true
  markov_rank: 128
