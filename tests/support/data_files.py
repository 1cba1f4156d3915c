"""Provides the same chats in every row format and container."""

import csv
import io
import json

import numpy

PAIRS = [('Say "hi", twice;\tplease', "hi,\n\nhi"), ("naïve 漢字 🙂\u2028on", "[1] ok"), ("2 + 3", "5")]
ROLES = ("user", "assistant")


def turns(pair, roles=ROLES, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, pair, strict=True)]


SHAPES = {
    "openai": lambda pair: {"messages": turns(pair)},
    "openai as conversations": lambda pair: {"conversations": turns(pair), "id": 7},
    "content parts": lambda pair: {"messages": turns([[{"type": "text", "text": text}] for text in pair])},
    "sharegpt": lambda pair: {"conversations": turns(pair, ("human", "gpt"), ("from", "value"))},
    "other case": lambda pair: {" Messages ": turns(pair, ("USER", "Model"), ("Role", "CONTENT"))},
    "alpaca": lambda pair: {"instruction": pair[0], "input": "", "output": pair[1]},
    "prompt": lambda pair: {"prompt": pair[0], "completion": pair[1]},
    "response": lambda pair: {"Prompt": pair[0], "Response": pair[1], "messages": None},
    "not a number": lambda pair: {"instruction": pair[0], "output": pair[1], "score": float("nan")},
    "messages and a reply": lambda pair: {"messages": turns(pair)[:1], "reply": pair[1]},
    "message lists": lambda pair: {"prompt": turns(pair)[:1], "completion": turns(pair)[1:]},
}


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(rows, delimiter=",", cell=json.dumps, **options):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options)
    writer.writerow(rows[0])
    writer.writerows([cell(x) if isinstance(x, list) else x for x in row.values()] for row in rows)
    return text.getvalue()


CONTAINERS = {
    "a.jsonl": lambda rows: lines(rows, ensure_ascii=False),
    "lines.json": lines,
    "blank lines.ndjson": lambda rows: "\n" + lines(rows).replace("\n", "\n \n"),
    "joined.jsonl": lambda rows: "\ufeff".join(lines([row]) for row in rows),
    "array.json": json.dumps,
    "indented array.JSONL": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "indented.json": lambda rows: lines(rows, indent=1),
    "a[1].csv": table,
    "pandas.csv": lambda rows: table([{"": n} | row for n, row in enumerate(rows)], cell=repr),
    "numpy.csv": lambda rows: table(rows, cell=lambda items: str(numpy.array(items))),
    "semicolons.csv": lambda rows: "sep=;\n" + table(rows, ";"),
    "tabs.tsv": lambda rows: table(rows, "\t", quoting=csv.QUOTE_ALL),
    "titled.csv": lambda rows: "Our prompts, December,,\n\n" + table(rows) + ",,\n\n",
}
