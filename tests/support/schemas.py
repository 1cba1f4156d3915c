"""Makes varied JSON schemas, and a tiny model that can finish replies to them."""

import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny

# Several of these span the end of one JSON token and the start of the next, as a real vocabulary's do.
MERGES = [
    *[('"', ","), ('"', ":"), ("{", '"'), ('"', "}"), ("Ġ", '"'), ('"', "]"), ("[", '"'), ("}", ","), ("]", ",")],
    *[("}", "}"), ("Ġ", "["), ("Ġ", "{"), ("Ġ", "-"), ("t", "r"), ("u", "e"), ("tr", "ue"), ("Ġ", "true"), ("n", "a")],
    *[("m", "e"), ("na", "me"), ("i", "d"), ("e", "r"), ("i", "n"), ("1", "0"), ("a", "b"), ("l", "l"), ('Ġ"', '",')],
]
KEYS = ["name", "id", "size", "inner", "true", "größe", "a b", 'say "hi"', "items", "x"]
LEAVES = [
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 99, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 9.25},
    {"type": "boolean"},
    {"type": ["null", "boolean"]},
    {"enum": ["north", "north-east", "naïve", 10, None]},
    {"const": {"id": [1, "two"]}},
]
RECURSIVE = {
    "type": "object",
    "properties": {"id": {"type": "boolean"}, "inner": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}},
    "required": ["id"],
    "additionalProperties": False,
}


def varied_schemas(count):
    """Returns this many different schemas, the same ones each time."""
    rng = random.Random(0)
    schemas = [RECURSIVE, *LEAVES]
    while len(schemas) < count:
        schema = _compound(rng, depth=2) | {"$defs": {"shared": rng.choice(LEAVES)}}
        if schema not in schemas:
            schemas.append(schema)
    return schemas[:count]


def _compound(rng, depth):
    def part():
        if depth > 1 and rng.random() < 0.3:
            return _compound(rng, depth - 1)
        return rng.choice([*LEAVES, {"$ref": "#/$defs/shared"}])

    kind = rng.choice(["object"] * 4 + ["array", "tuple", "union"])
    if kind == "array":
        return {"type": "array", "items": part(), "minItems": rng.randint(0, 2), "maxItems": 2}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [part(), part()], "items": False, "minItems": 2}
    if kind == "union":
        return {"anyOf": [part(), part()]}
    keys = rng.sample(KEYS, rng.randint(1, 3))
    required = [key for key in keys if rng.random() < 0.75]
    properties = {key: part() for key in keys}
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def save_model(folder, **changes):
    """Saves a tiny model whose tokenizer has merges, and marks for thinking of which only one pair is special."""
    tiny.save_model(folder, num_hidden_layers=2, **changes)
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["<think>", "</think>", "[END]"])
    tokenizer.save_pretrained(folder)
    return folder
