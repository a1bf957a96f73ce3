"""Displays that a later cell may update."""

from firecell._eval.outputs import METADATA_KEY, estimated_bytes
from firecell._sources.notebooks import Json


def is_updatable(outputs: list[Json]) -> bool:
    return any(_id_of(output) is not None for output in outputs)


def with_updates_in_place(cells: list[list[Json]]) -> list[list[Json]]:
    """Return each cell's outputs as Jupyter leaves them: all displays of one id have its last content."""
    latest = {_id_of(output): output for outputs in cells for output in outputs}
    return [
        [
            output if _id_of(output) is None else latest[_id_of(output)]
            for output in outputs
            if not _firecell_metadata(output).get("is_update")
        ]
        for outputs in cells
    ]


def bytes_in_place(cells: list[list[Json]]) -> int:
    """Estimate the size of the outputs once updated. One large update may stand in for many displays."""
    outputs = [output for outputs in cells for output in outputs]
    sizes = {id(output): estimated_bytes(output) for output in outputs}
    return sum(sizes[id(output)] for outputs in with_updates_in_place(cells) for output in outputs)


def _id_of(output: Json) -> str | None:
    return _firecell_metadata(output).get("display_id")


def _firecell_metadata(output: Json) -> Json:
    return output.get("metadata", {}).get(METADATA_KEY, {})  # type: ignore[no-any-return]
