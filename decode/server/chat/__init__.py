"""Renders chats that have tools and reasoning, and reads those back out of the model's replies."""
