"""Runs requests with continuous batching: scheduling, prefill, speculative decode steps and CUDA graphs.

`engine` is the loop, `model_runner` is one step on the device, and `engine_thread` serves callers on other threads.
"""
