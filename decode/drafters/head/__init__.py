"""Drafts with a trained head (EAGLE, Medusa, MTP and the others), which reads the target's hidden states.
It also holds the configs for heads, and the trees that `tune` saves beside a head."""
