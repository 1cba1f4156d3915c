"""Runs training on several ranks, with DeepSpeed ZeRO.

It starts the ranks, passes values between them, and stops them all when one fails.
"""
