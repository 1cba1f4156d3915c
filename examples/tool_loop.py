"""Answers a question with the help of a tool, through the server and the `openai` package. Start the server first:

headstart serve --model HuggingFaceTB/SmolLM2-1.7B-Instruct --chat-template examples/smollm2_tools.jinja --drafter ngram
"""

import argparse
import json
import os
from typing import Any

from openai import OpenAI

MAX_TURNS = 4
STOCK = {"hammer": 14, "ladder": 3, "paintbrush": 52}
TOOLS: Any = [
    {
        "type": "function",
        "function": {
            "name": "count_in_stock",
            "description": "Returns how many of a product the shop has in stock.",
            "parameters": {
                "type": "object",
                "properties": {"product": {"type": "string", "enum": list(STOCK)}},
                "required": ["product"],
            },
        },
    }
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="How many ladders do we have in stock?")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
args = parser.parse_args()

client = OpenAI(base_url=args.url, api_key=os.environ.get("HEADSTART_API_KEY", "unused"))
model = client.models.list().data[0].id
messages: list[Any] = [{"role": "user", "content": args.question}]
for _ in range(MAX_TURNS):
    answer = client.chat.completions.create(model=model, messages=messages, tools=TOOLS, temperature=0, max_tokens=200)
    message = answer.choices[0].message
    if not message.tool_calls:
        print(message.content)
        break
    messages.append(message)
    for call in message.tool_calls:
        product = json.loads(call.function.arguments).get("product")
        result = json.dumps({"product": product, "in_stock": STOCK.get(product, 0)})
        print(f"{call.function.name}({call.function.arguments}) returned {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
