"""Holds the drafters that need no weights: they look up continuations in the text, in a corpus or in past logits.
Each scores its nodes with a heuristic probability of acceptance, so that its tree can be pruned and merged."""
