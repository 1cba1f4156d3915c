"""Serves OpenAI's completion and chat APIs over HTTP. Only `config` may be imported without FastAPI and uvicorn.

A request goes from `app` (routes) through `protocol` (validation) and `preprocess` (tokenizing) to `responses`.
"""
