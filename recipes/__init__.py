"""Holds the shipped recipes, which `fit --recipe` finds by bare name.

Those in base/ hold the keys that several recipes share.
"""
