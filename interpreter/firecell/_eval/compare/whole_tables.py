"""A table past its preview. An executed notebook has a digest of its CSV, and the CSV itself if that is small."""

import base64
import contextlib
import csv
import hashlib
import io
import itertools
import zlib
from pathlib import Path

from firecell._eval.compare.findings import Findings
from firecell._eval.compare.tables import compare_rows

# It has `sha256` and perhaps `csv`, or nothing if the table could not be fetched.
WholeTable = dict[str, str]

MAX_CSV_BYTES = 16 * 2**20

csv.field_size_limit(MAX_CSV_BYTES)


def packed(path: Path) -> WholeTable:
    with path.open("rb") as file:
        whole = {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    if path.stat().st_size <= MAX_CSV_BYTES:
        whole["csv"] = base64.b64encode(zlib.compress(path.read_bytes(), 1)).decode()
    return whole


def compare_whole(old: WholeTable, new: WholeTable, findings: Findings) -> None:
    if not (old.get("sha256") and new.get("sha256")):
        findings.cannot_check("a table is too large to fetch past its preview")
    elif old["sha256"] != new["sha256"]:
        with contextlib.suppress(KeyError, ValueError, zlib.error, csv.Error, StopIteration):
            _compare_files(_unpacked(old), _unpacked(new), findings)
            return
        findings.differ("the table differs past its preview; it is too large to say where, or to allow a tolerance")


def _compare_files(old: io.StringIO, new: io.StringIO, findings: Findings) -> None:
    pairs = zip(csv.reader(old), csv.reader(new), strict=True)
    heading = next(pairs)
    rows = ((f"row {number}", *pair) for number, pair in enumerate(pairs, 1) if pair[0] != pair[1])
    compare_rows(heading[0], itertools.chain([("the heading", *heading)], rows), findings.leeway.same_text, findings)


def _unpacked(whole: WholeTable) -> io.StringIO:
    content = zlib.decompressobj().decompress(base64.b64decode(whole["csv"]), MAX_CSV_BYTES)
    if hashlib.sha256(content).hexdigest() != whole["sha256"]:
        raise ValueError("it is damaged")
    return io.StringIO(content.decode("utf-8-sig"), newline="")
