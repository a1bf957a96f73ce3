"""An output as a notebook stores it. Its author may have got any part of it wrong."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from firecell._eval.compare.whole_tables import WholeTable
from firecell._eval.document import sound_bundle
from firecell._sources.notebooks import Json


class _Ours(Struct):
    table: WholeTable | None = None


class _Metadata(Struct):
    firecell: _Ours = msgspec.field(default_factory=_Ours)


class Output(Struct):
    output_type: Literal["stream", "display_data", "execute_result", "error"]
    name: str = "stdout"
    text: Any = ""
    data: Json = {}
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    ename: str = ""
    evalue: str = ""

    def __post_init__(self) -> None:
        self.data = sound_bundle(self.data)

    @property
    def first_line(self) -> str:
        return str(self.data.get("text/plain") or ", ".join(self.data)).strip().partition("\n")[0]


def read_outputs(outputs: object) -> list[Output]:
    return msgspec.convert(outputs or [], list[Output])


def stream_of(outputs: list[Output], name: str) -> str:
    """Its pieces and their order among other outputs vary between runs."""
    return "".join(str(one.text) for one in outputs if one.output_type == "stream" and one.name == name)


def with_stream(outputs: list[Output], name: str, text: str) -> list[Output]:
    others = [one for one in outputs if (one.output_type, one.name) != ("stream", name)]
    return [*others, Output("stream", name, text)]
