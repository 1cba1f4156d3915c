"""Holds the Lightning callbacks that act after each optimizer step.

They show progress, validate and save the best heads, and write checkpoints.
"""
