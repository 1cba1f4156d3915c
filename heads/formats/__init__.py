"""Heads as other engines and trainers store them."""
