"""Holds the constraint on a reply's form. The first four fields have the names of TensorRT-LLM."""

import json as json_module
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, StrictBool, StrictStr

from spec_common.errors import InputError, first_line, require
from spec_common.typed_config import config, shown

KINDS = ("json", "regex", "grammar", "json_object", "choice")


class GrammarError(InputError):
    """Refuses a constraint that cannot be compiled, or ends a reply that its grammar cannot continue."""


@config(frozen=True)
class GuidedDecodingParams:
    """Makes a reply match exactly one of the first five fields."""

    json: Any = None  # a JSON schema: a dict, its text, or a pydantic model
    regex: StrictStr | None = None  # It must match the whole reply.
    grammar: StrictStr | None = None  # in GBNF, or in llguidance's Lark syntax
    json_object: StrictBool = False  # any JSON object
    choice: Sequence[StrictStr] | None = None  # The reply is one of these texts.
    # With this mark alone, the reply begins with free thinking, and the constraint holds from the mark on.
    thinking_end: StrictStr | None = None
    # With this one too, the reply thinks only if it begins with this mark.
    thinking_start: StrictStr | None = None

    def __post_init__(self) -> None:
        given = [
            kind for kind in KINDS if getattr(self, kind) is not None and (kind != "json_object" or self.json_object)
        ]
        require(
            len(given) == 1,
            f"GuidedDecodingParams has {' and '.join(given) or 'no constraint'}. Set one of {', '.join(KINDS)}.",
        )
        require(self.choice is None or len(self.choice) > 0, "choice is empty. List the texts that a reply may be.")
        require("" not in (self.thinking_start, self.thinking_end), "A mark of the thinking is empty. Leave it out.")
        require(
            self.thinking_end or not self.thinking_start,
            "thinking_start is set, but thinking_end is not. Give the mark that ends the thinking too.",
        )


def schema_text(schema: Any) -> str:
    """Returns a JSON schema as text, from any of the forms that `GuidedDecodingParams.json` takes."""
    if isinstance(schema, str):
        return schema
    if isinstance(schema, BaseModel) or (isinstance(schema, type) and issubclass(schema, BaseModel)):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise GrammarError(f"The JSON schema is {shown(schema)}. Give a dict, its text, or a pydantic model.")
    try:
        return json_module.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"The schema cannot be written as JSON: {first_line(error)}. Correct it.") from None
