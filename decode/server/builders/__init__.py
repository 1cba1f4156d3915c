"""Writes the engine's outputs as responses in OpenAI's formats, in full or as a stream of events."""
