"""Holds the fields that constrain a reply's form: OpenAI's `response_format`, and vLLM's two ways to give a grammar."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from decode.grammar.params import GuidedDecodingParams
from decode.server.errors import ApiError
from decode.server.protocol.base import Json, StrictModel

Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class NamedSchema(StrictModel):
    name: str | None = None
    description: str | None = None
    schema_: Annotated[Json, Field(alias="schema")] = {"type": "object"}  # pydantic has a `schema` of its own.
    strict: bool = True  # The schema is enforced either way.


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            problem = (
                'response_format takes json_schema with the type "json_schema", and only then. Give both or neither.'
            )
            raise ApiError(400, problem, "response_format")
        return self


class StructuredOutputs(StrictModel):
    json_: Annotated[Json | str | None, Field(alias="json")] = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False


class ConstraintFields(StrictModel):
    """At most one of these may ask for something."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # These are vLLM's older names.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def constraint(self) -> GuidedDecodingParams | None:
        named_schema = self.response_format.json_schema
        structured = self.structured_outputs
        values_by_kind: dict[str, list[object]] = {
            "json": [named_schema and named_schema.schema_, structured.json_, self.guided_json],
            "json_object": [self.response_format.type == "json_object" or None, structured.json_object or None],
            "regex": [structured.regex, self.guided_regex],
            "choice": [structured.choice, self.guided_choice],
            "grammar": [structured.grammar, self.guided_grammar],
        }
        given: list[Json] = [
            {kind: value} for kind, values in values_by_kind.items() for value in values if value is not None
        ]
        if len(given) > 1:
            raise ApiError(400, f"The request has {len(given)} constraints on its reply. Give one.", "response_format")
        return GuidedDecodingParams(**given[0]) if given else None
