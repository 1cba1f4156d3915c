"""Defines the keys of a recipe, and loads recipes from YAML files and the command line.

The modules that read the data section do not import torch, so that bad data is reported at once.
"""
