"""Reads users' data for training, benchmarks and datastores, without importing torch.
`readers` and `rows` turn files into rows, and `row_formats` turns a row into a chat, a text or tokens."""
