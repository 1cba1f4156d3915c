# An EAGLE-3 head for Llama-3.1-8B-Instruct, on one 80 GB GPU. It has not yet run on a GPU.
# The model is gated: ask for access on its Hub page, then run `hf auth login`.
# `python -m trainer fit --help` explains every key.
target:
  model: meta-llama/Llama-3.1-8B-Instruct
  dtype: bfloat16

head:
  # The inputs of these layers: the paper's choice for 32.
  taps: [2, 16, 29]
  # A smaller vocabulary drafts faster, but tokens outside it are never proposed.
  # Raise it for multilingual text.
  draft_vocab_size: 32000

# The tree that is validated, saved with the head and served by default. A GPU verifies
# dozens of tokens for the price of one; for large batches, serve with a short chain.
tree:
  depth: 7
  top_k: 8
  tokens: 59

data:
  # Only the prompts and history are used: the target writes the replies that are learnt.
  # Your own traffic is the best data, as in `--data.path logs.jsonl --data.split train`.
  path: HuggingFaceH4/ultrachat_200k
  split: train_sft
  # Time grows in step with this, and acceptance with its logarithm. null takes all.
  chats: 50000
  # Match the temperature that you serve at.
  temperature: 0.7
  max_length: 4096
  max_reply_tokens: 1024
  batch_size: 256

train:
  epochs: 2
  # Lower this, and raise `accumulate`, on a smaller GPU.
  batch_tokens: 8192
  accumulate: 4
  depth: 7
  lr: 5e-4
  checkpoint_steps: 500

validation:
  prompts: 128
  max_tokens: 256
  times: 20
