"""Runs requests with continuous batching, in steps that each prefill and decode in one pass.

`engine` is the loop. On the host, `scheduling` and `token_budget` choose a step, and `planner` makes it plain data.
`runner` runs that on the device. `engine_thread` serves callers on other threads.
"""
