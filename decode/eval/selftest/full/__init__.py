"""Runs `selftest --full`, whose stages serve and train a random model. Start at stages.py.
Each stage is a process of its own, so that a crash or a hang ends only that stage.
"""
