"""Holds the verifiers, which decide from the target's logits which path of a draft tree is accepted.

The default verifier and rejection sampling are lossless. Typical and relaxed acceptance change the text.
"""
