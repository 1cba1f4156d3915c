"""Implements each kind of head, with its config, in a file of its own.

To add one, extend a class of `heads.base` here and list it in `heads.registry`.
"""
