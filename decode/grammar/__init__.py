"""Constrains a reply to a grammar, with llguidance. It runs on the host, and knows neither requests nor tensors."""
