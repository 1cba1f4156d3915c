# An EAGLE-3 head for Qwen3.5-4B, on one 40 GB GPU. The run ends by comparing it with the model's own MTP module.
base: eagle3_llama8b.yaml

target:
  model: Qwen/Qwen3.5-4B

data:
  # The template drops the thinking of earlier turns, so they could not share a sample.
  history: data
  # Train as you serve. With thinking, raise max_reply_tokens too.
  chat_template_kwargs:
    enable_thinking: false

head:
  # The paper's choice for 32 layers.
  taps: [2, 16, 29]
