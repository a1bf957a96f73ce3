"""An output as a notebook stores it. Its author may have got any part of it wrong."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from firecell._eval.compare.full_tables import FullTable
from firecell._eval.document import valid_bundle
from firecell._sources.notebooks import Json


class _FirecellMetadata(Struct):
    table: FullTable | None = None


class _Metadata(Struct):
    firecell: _FirecellMetadata = msgspec.field(default_factory=_FirecellMetadata)


class StoredOutput(Struct):
    output_type: Literal["stream", "display_data", "execute_result", "error"]
    name: str = "stdout"
    text: Any = ""
    data: Json = {}
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    ename: str = ""
    evalue: str = ""

    def __post_init__(self) -> None:
        self.data = valid_bundle(self.data)

    @property
    def first_line(self) -> str:
        return str(self.data.get("text/plain") or ", ".join(self.data)).strip().partition("\n")[0]


def read_outputs(outputs: object) -> list[StoredOutput]:
    return msgspec.convert(outputs or [], list[StoredOutput])


def stream_of(outputs: list[StoredOutput], name: str) -> str:
    """Join a stream's text, since its pieces and their order among other outputs vary between runs."""
    return "".join(str(one.text) for one in outputs if one.output_type == "stream" and one.name == name)


def with_stream(outputs: list[StoredOutput], name: str, text: str) -> list[StoredOutput]:
    others = [one for one in outputs if (one.output_type, one.name) != ("stream", name)]
    return [*others, StoredOutput("stream", name, text)]
