"""Holds the operations of a training step: variable-length attention and the distillation losses.
Each of them also computes its gradients.
"""
