"""Read a stored JSON file that states the version of its format."""

from typing import TypeVar

import msgspec

Model = TypeVar("Model")


class LaterFormat(Exception):
    """A file that a later firecell wrote. The message completes a sentence about that file."""

    def __init__(self, version: int) -> None:
        super().__init__(f"has format {version}, and needs a later firecell")
        self.version = version


def decode_versioned(text: bytes, model: type[Model], newest: int, field: str = "format") -> Model:
    """Decode a file whose `field` is at most `newest`. Raises LaterFormat or msgspec.DecodeError.

    The version is read first, since a later format may not fit the model at all.
    """
    header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    if field not in header:
        raise msgspec.ValidationError(f"Object missing required field `{field}`")
    if (version := msgspec.json.decode(header[field], type=int)) > newest:
        raise LaterFormat(version)
    return msgspec.json.decode(text, type=model)
