"""Finds out why a head gives little speed-up: measures.py measures the head, and findings.py names the causes.
A bad head still gives the right output, so nothing else would report it."""
