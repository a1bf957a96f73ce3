"""The validation of requests, whether they come over HTTP or from the embedded SDK."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from firecell._errors import InvalidRequest, RequestTooLarge

MAX_JSON_REQUEST_BYTES = 8 * 2**20

Model = TypeVar("Model")

_IDEMPOTENCY_KEY = re.compile(r"(?! )[ -~]{1,255}(?<! )")


def parse_request(body: bytes, model: type[Model]) -> Model:
    try:
        return msgspec.json.decode(body, type=model)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def build_request(model: type[Model], **fields: object) -> Model:
    """Make a request by way of JSON, so that an embedded sandbox refuses just what a gateway would."""
    try:
        body = json.dumps(fields, default=_to_builtins, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the arguments cannot be sent as JSON: {error}") from None
    if len(body) > MAX_JSON_REQUEST_BYTES:
        raise RequestTooLarge(f"the request is over {MAX_JSON_REQUEST_BYTES:,} bytes")
    return parse_request(body, model)


def check_query(arguments: Mapping[str, Sequence[bytes]], model: type[msgspec.Struct] | None) -> None:
    """Refuse a parameter that the model lacks, or that is repeated."""
    known = model.__struct_encode_fields__ if model else ()
    for name, values in arguments.items():
        if name not in known:
            taken = ", ".join(f"`{one}`" for one in known) or "none"
            raise InvalidRequest(f"in the query: unknown parameter {name[:100]!r}; this route takes {taken}")
        if len(values) > 1:
            raise InvalidRequest(f"in the query: `{name}` is given more than once")


def parse_query(fields: Mapping[str, str], model: type[Model]) -> Model:
    try:
        return msgspec.convert(fields, model, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"in the query: {error}") from None


def checked_idempotency_key(key: str | None) -> str | None:
    """Validate an idempotency key, allowing only what an HTTP header carries unchanged."""
    if key is not None and not (isinstance(key, str) and _IDEMPOTENCY_KEY.fullmatch(key)):
        raise InvalidRequest("an Idempotency-Key is 1 to 255 printable ASCII characters, with no space at either end")
    return key


def _to_builtins(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"one of them is of type {type(value).__name__}")
