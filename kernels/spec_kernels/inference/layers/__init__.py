"""Holds the parts of a Llama layer other than attention: linear layers, RMS norm, RoPE and SiLU.
`llama_layers` runs whole layers from those parts.
"""
