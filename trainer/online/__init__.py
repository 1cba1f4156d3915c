"""Trains a head on a server's recording for as long as it runs, and publishes each head that is clearly better.

Start at `learner.py`. It is one process, and uses neither Lightning nor DeepSpeed.
"""
