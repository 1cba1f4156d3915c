"""Provides chats for training tests."""

import json

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hey"}]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def user(text):
    return [{"role": "user", "content": text}]
