"""Runs training on several ranks, with DeepSpeed ZeRO.

It starts the ranks, groups those that share a target, passes values between them, and stops them all when one fails.
"""
