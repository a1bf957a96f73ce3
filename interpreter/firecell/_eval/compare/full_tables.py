"""A table past its preview. An executed notebook has a digest of its rows, and the rows too if they are few enough."""

import base64
import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from firecell._eval.compare.findings import Findings
from firecell._eval.compare.tables import compare_rows
from firecell._models.tables import FileFormat, Table, Value

# It has `sha256` and perhaps `rows`, or nothing if the table could not be fetched. Pages cut long values and spell a
# NaN as a null, so a table that may have those has the digest of its `csv` or `parquet` file too.
FullTable = dict[str, str]

MAX_ROWS_BYTES = 16 * 2**20
_PARQUET_WRITER = re.compile(rb"parquet-cpp-arrow version [\w.]{1,20}")
_MAX_FOOTER_BYTES = 2**20
# A line of `rows` is a row's number and values. Row 0 is the heading, and starts each further set of columns.
_LINE = msgspec.json.Decoder(tuple[int, list[Value]])


def pack_table(pages: Iterable[Table], download: Callable[[FileFormat], Path]) -> FullTable:
    digest, content = hashlib.sha256(), bytearray()
    is_cut = has_gaps = False
    for page in pages:
        floats = [place for place, column in enumerate(page.columns) if column.type == "float"]
        has_gaps = has_gaps or any(row[place] is None for row in page.rows for place in floats)
        is_cut |= bool(page.cut_values)
        heading = [] if page.offset else [(0, [column.name for column in page.columns])]
        lines = msgspec.json.Encoder().encode_lines([*heading, *enumerate(page.rows, (page.offset or 0) + 1)])
        digest.update(lines)
        content += lines[: MAX_ROWS_BYTES + 1 - len(content)]
    whole = {"sha256": digest.hexdigest()}
    if len(content) <= MAX_ROWS_BYTES:
        whole["rows"] = base64.b64encode(zlib.compress(content, 1)).decode()
    if is_cut:
        whole["csv"] = _digest_of(download("csv"))
    return whole | (_parquet_digest(download("parquet")) if has_gaps else {})


def digest_table(download: Callable[[FileFormat], Path]) -> FullTable:
    """Digest the files of a table that would be slow to read in pages."""
    return {"sha256": _digest_of(download("csv")), **_parquet_digest(download("parquet"))}


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parquet_digest(path: Path) -> FullTable:
    """Digest a Parquet file, for one release of its writer. The file is hostile, so it is not parsed."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_FOOTER_BYTES))
        return {"parquet": _digest_of(path), "writer": b"".join(_PARQUET_WRITER.findall(file.read())[-1:]).decode()}


def compare_full_tables(old: FullTable, new: FullTable, findings: Findings) -> None:
    if not (old.get("sha256") and new.get("sha256")):
        findings.cannot_check("a table is too large to fetch past its preview")
        return
    has_same_rows = old["sha256"] == new["sha256"]
    try:
        if not has_same_rows:
            _compare_lines(_unpacked(old), _unpacked(new), findings)
    except (KeyError, ValueError, zlib.error):
        findings.add_difference(
            "the table differs past its preview; it is too large to say where, or to allow a tolerance"
        )
    if findings.differences:
        return
    if old.get("csv") != new.get("csv"):
        findings.add_difference("the table differs in a value that is too long to show, or to allow a tolerance")
    elif old.get("parquet") != new.get("parquet"):
        if has_same_rows and old.get("writer") == new.get("writer"):
            findings.add_difference("the table differs in whether a value is null, NaN or empty")
        else:
            findings.note_not_compared("whether a table's missing values are null, NaN or empty")


def _compare_lines(old: list[bytes], new: list[bytes], findings: Findings) -> None:
    starts = [place for place, line in enumerate(old) if line.startswith(b"[0,")]
    if starts[:1] != [0] or len(old) != len(new):
        raise ValueError("they have different shapes")

    def rows(start: int, end: int) -> Iterator[tuple[str, list[Value], list[Value]]]:
        for one, other in zip(old[start:end], new[start:end], strict=True):
            if one != other:
                (number, stored), (_, values) = _LINE.decode(one), _LINE.decode(other)
                if len(stored) != len(values):
                    raise ValueError("they have different shapes")
                yield f"row {number}" if number else "the heading", stored, values

    for start, end in zip(starts, [*starts[1:], len(old)], strict=True):
        names = list(map(str, _LINE.decode(old[start])[1]))
        compare_rows(names, rows(start, end), findings.tolerances.same_value, findings)


def _unpacked(whole: FullTable) -> list[bytes]:
    content = zlib.decompressobj().decompress(base64.b64decode(whole["rows"]), MAX_ROWS_BYTES)
    if hashlib.sha256(content).hexdigest() != whole["sha256"]:
        raise ValueError("it is damaged")
    return content.splitlines()
