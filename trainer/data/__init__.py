"""From chats, prompts or nothing at all to batches of tokens."""
