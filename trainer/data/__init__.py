"""Turns a recipe's data into training batches, together with the target's hidden states for them.
Rows (`sources`) become shards of tokens (`prepare`), with the target's replies (`generation`). The shards' samples
are packed into steps (`sampler`) and collated."""
