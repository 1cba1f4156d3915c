"""Reads users' data for training, benchmarks and datastores, without importing torch.
`readers`, `rows` and `recorded_rows` turn files into rows.
`row_formats` turns a row into a chat, a text or tokens, with `logs`, `messages` and `values` for its parts.
"""
