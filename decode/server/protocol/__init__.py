"""Parses and validates the bodies of requests. A field that would change the output and that we lack is an error."""
