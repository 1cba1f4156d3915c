"""The OpenAI-compatible server. Only `command` may be imported without FastAPI, pydantic and uvicorn."""
