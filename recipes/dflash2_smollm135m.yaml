# DFlash 2: DFlash with convolutions along its block, and a selector that links neighbouring draft tokens.
base: dflash_smollm135m.yaml

head:
  conv_kernel_size: 2
  selector_rank: 128
