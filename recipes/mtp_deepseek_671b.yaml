# Fine-tunes the full-size DeepSeek-V3's MTP module on two nodes of eight 141 GB GPUs (H200). Start it with torchrun or
# srun. It has been planned with `--dry-run --gpu-gib 131`, and has not run.
base: mtp_deepseek.yaml

target:
  tensor_parallel: 16

parallel:
  # The module has 11.6 B weights, which take 173 GiB with their gradients and AdamW's state.
  zero_stage: 3

train:
  # One batch for each GPU.
  accumulate: 16
