"""Holds the operations of layers that carry a state from token to token: the gated delta rule, Mamba2's scan, and the
causal convolution. A forward pass reads the committed state and records its inputs. Only a commit writes the state.
"""
