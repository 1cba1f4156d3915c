# What the GPU recipes share. None of them has yet run on a GPU.
# `headstart fit --help` explains every key.
target:
  dtype: bfloat16

data:
  # Only the prompts and history are used: the target generates the replies to train on.
  # Your own traffic is the best data, as in `--data.path logs.jsonl`.
  path: HuggingFaceH4/ultrachat_200k
  split: train_sft
  # Training time grows linearly with this, and acceptance with its logarithm. null takes all.
  chats: 50000
  # Match the temperature that you serve at.
  temperature: 0.7
  max_length: 4096
  max_reply_tokens: 1024
  batch_size: 256

train:
  epochs: 2
  # `--dry-run` says whether a batch fits your GPU.
  batch_tokens: 4096
  # A step has this many batches on all GPUs together, so 8 keep one node busy. Raise it for several.
  accumulate: 8

validation:
  prompts: 128
  max_tokens: 256
  times: 20
