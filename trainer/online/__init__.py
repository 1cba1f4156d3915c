"""Trains a head on a server's recording for as long as it runs, and publishes each head that is clearly better.

Start at `learner.py`. It is one process, with a plain loop in place of Lightning's Trainer.
"""
