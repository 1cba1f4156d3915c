# An EAGLE-3 head for gpt-oss-20b, on one 80 GB GPU. It fits even if the MXFP4 experts have to be expanded.
base: eagle3_llama8b.yaml

target:
  model: openai/gpt-oss-20b

data:
  # The template drops the reasoning of earlier turns, so they could not share a sample.
  history: data
  # Train as you serve. With more effort, raise max_reply_tokens too.
  chat_template_kwargs:
    reasoning_effort: low

head:
  # The paper's rule for 24 layers.
  taps: [2, 12, 21]
  # SpecForge's width. The default would be that of a single expert.
  intermediate_size: 17280
