"""Runs a planned step on the device. Start at `model_runner`, which takes a `step_plan` and gives a `step_output`."""
