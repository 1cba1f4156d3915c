"""Holds what all bodies share: strict validation, and errors that name their field."""

import json
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from decode.server.errors import ApiError
from decode.server.protocol.limits import Limits

Json = dict[str, Any]

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
MEDIA_PARTS = ("image_url", "input_image", "image", "video_url", "audio_url", "input_audio", "file", "input_file")


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    """Reads `model_fields` once, since it is slow and a chat may have thousands of messages."""
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class StrictModel(BaseModel):
    """Converts no types, treats null as absent, and refuses an unknown field unless its value asks for nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # These are OpenAI's and vLLM's fields that we do not support, with the values at which they ask for nothing.
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = _field_names(cls)
        for name, value in given.items():
            if value is None or name in known:
                continue
            allowed = cls.neutral_values.get(name, ())
            if value not in allowed:
                advice = f"Leave it out, or set it to {json.dumps(allowed[0])}." if allowed else "Leave it out."
                raise ApiError(400, f"This server does not support {name:.80}. {advice}", name[:80])
        return {name: value for name, value in given.items() if value is not None}


class Body(StrictModel):
    """Holds the whole body of a request."""

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes | bytearray, limits: Limits) -> Self:
        """Checks the sizes before pydantic sees any item, so that an oversized field is cheap to refuse."""
        try:
            given = from_json(raw, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body is not a JSON object. Send one with the request's fields.")
        cls._check_sizes(given, limits)
        return cls.from_fields(given)

    @classmethod
    def from_fields(cls, given: Json) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:80]
            raise ApiError(400, f"{param}: {first['msg']:.200}.", param) from None

    @classmethod
    def _check_sizes(cls, given: Json, limits: Limits) -> None:
        limits.check_lists(given)


class Labels(StrictModel):
    """Holds the fields with which a client labels a request. They change no output, and are not kept."""

    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    request_id: str | None = None
    metadata: Json | None = None
    store: bool = False


def joined_text(content: Any) -> Any:
    """Joins a list of text parts into one text, and leaves any other value for pydantic to judge."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in TEXT_PARTS and isinstance(part.get("text"), str):
            continue
        if kind in MEDIA_PARTS:
            problem = f"A part has the type {kind}, and this server accepts only text, whatever the model. Remove it."
            raise ApiError(400, problem, "content", "unsupported_content")
        raise ApiError(400, 'This server accepts only text. Give parts as {"type": "text", "text": ...}.', "content")
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(joined_text)]
