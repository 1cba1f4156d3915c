"""Holds the utilities that every package shares, and imports none of those packages.
They cover errors, config validation, atomic writes, the console, data readers, and the OpenAI and W&B clients."""
