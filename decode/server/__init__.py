"""Serves OpenAI's APIs over HTTP. Only `config` and `chat` may be imported without FastAPI and uvicorn.

A request goes from `app` (routes) through `protocol` (validation) and `preprocess` (tokenizing) to `builders`, which
write its response. `chat` holds what depends on the model's template: tools and reasoning.
`recorder`, `learner` and `head_reload` are the server's part in learning from its traffic.
"""
