"""Holds the shipped recipes, which `fit --recipe` finds by bare name.

Those in base/ hold the keys that several recipes share.
Those in earlier/ are past versions, with which the runs of earlier releases resume.
"""
