"""Turns a checkpoint into a target. Start at `loader`, which chooses how the weights are read and checks the result."""
