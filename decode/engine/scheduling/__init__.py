"""Decides which requests run and what they hold of the cache. The subclasses are for sliding windows and hybrids."""
