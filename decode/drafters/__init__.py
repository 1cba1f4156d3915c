"""Holds the drafters, which propose the tokens that the target verifies, and the configs by which users choose them.
To add one, subclass `Drafter` and `DecodingConfig` (base.py), and give it a name in registry.py."""
