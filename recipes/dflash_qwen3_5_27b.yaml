# DFlash for Qwen3.5-27B. Each rank spreads the target over two 80 GB GPUs.
# The run ends by comparing it with the model's own MTP module.
base: dflash_qwen3_8b.yaml

target:
  model: Qwen/Qwen3.5-27B
  gpus: 2

data:
  # Each request holds about 150 MB of recurrent state.
  batch_size: 128
  # Train as you serve. With thinking, raise max_reply_tokens too.
  chat_template_kwargs:
    enable_thinking: false

head:
  # The authors' rule for 64 layers: the outputs of layers 1, 16, 31, 46 and 61.
  taps: [2, 17, 32, 47, 62]
  # The mask of the authors' heads for this vocabulary.
  mask_token_id: 248070
