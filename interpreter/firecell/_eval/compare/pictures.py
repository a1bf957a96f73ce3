"""Compare pictures by their pixels, since the same ones can be encoded in many ways."""

import base64
import contextlib
import io
import itertools
import re
from collections.abc import Iterator

from PIL import Image, ImageChops, ImageSequence

from firecell._eval.compare.findings import Findings
from firecell._eval.compare.noise import mask_ids
from firecell._eval.compare.text import compare_text
from firecell._eval.results import DiffSide

SVG, PDF = "image/svg+xml", "application/pdf"
PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", SVG)
MAX_PIXELS = 50_000_000

# A sandbox's bytes reach only these of Pillow's decoders.
_FORMATS = ("PNG", "JPEG", "GIF")
_PDF_DATE = re.compile(rb"/(?:CreationDate|ModDate) \(D:[^)]{0,40}\)")
_HIGHLIGHT = (230, 0, 120)


def compare_pictures(mime: str, old: str, new: str, findings: Findings) -> None:
    if old == new:
        return
    sides = [DiffSide(bundle={mime: old}), DiffSide(bundle={mime: new})]
    found = findings.scratch()
    if mime == SVG:
        compare_text("the SVG", mask_ids(old), mask_ids(new), found)
    else:
        try:
            _compare_bytes(mime, base64.b64decode(old), base64.b64decode(new), found)
        except Exception:
            # Pillow fails in many ways on a damaged file.
            found.add_difference("the picture differs in its bytes, and cannot be compared by its pixels")
    if found.differences and not findings.ignores("pictures"):
        found.differences[0].sides[:0] = sides if mime != PDF else []
        findings.merge(found)


def _compare_bytes(mime: str, old: bytes, new: bytes, findings: Findings) -> None:
    if old == new or (mime == PDF and _PDF_DATE.sub(b"", old) == _PDF_DATE.sub(b"", new)):
        return
    for number, (one, other) in enumerate(itertools.zip_longest(_frames(old), _frames(new)), 1):
        what = "the picture" if number == 1 else f"frame {number} of the picture"
        if one is None or other is None:
            findings.add_difference(f"{what} is {'not stored' if one is None else 'missing'}")
            return
        if one.size != other.size:
            now, stored = (" \u00d7 ".join(map(str, frame.size)) for frame in (other, one))
            findings.add_difference(f"{what} has {now} pixels, where {stored} are stored")
            return
        changed = _changed(one, other)
        count, total = changed.histogram()[255], one.width * one.height
        if count > findings.tolerances.picture_tolerance * total:
            summary = f"{what} differs in {count:,} of its {total:,} pixels ({count / total:.2%})"
            findings.add_difference(summary, sides=[_highlighted(other, changed)])
            return


def _frames(content: bytes) -> Iterator[Image.Image]:
    room = MAX_PIXELS
    with contextlib.closing(Image.open(io.BytesIO(content), formats=_FORMATS)) as picture:
        for frame in ImageSequence.Iterator(picture):
            if (room := room - frame.width * frame.height) < 0:
                raise ValueError("too many pixels")
            if frame.mode.startswith("I"):
                # Converting 16 bits to 8 would hide a difference, so the bytes of each value become its channels.
                yield Image.frombytes("RGBa", frame.size, frame.convert("I").tobytes())
            else:
                # The colour of a transparent pixel cannot be seen.
                yield frame.convert("RGBA").convert("RGBa")


def _changed(old: Image.Image, new: Image.Image) -> Image.Image:
    """Make a mask that is white where the pictures differ."""
    changed = Image.new("L", old.size)
    for channels in zip(old.split(), new.split(), strict=True):
        changed = ImageChops.lighter(changed, ImageChops.difference(*channels))
    return changed.point([0] + [255] * 255)


def _highlighted(new: Image.Image, changed: Image.Image) -> DiffSide:
    paper = Image.new("RGBA", new.size, "white")
    faded = Image.blend(paper, Image.alpha_composite(paper, new.convert("RGBA")), 0.2).convert("RGB")
    faded.paste(_HIGHLIGHT, mask=changed)
    faded.save(file := io.BytesIO(), "PNG")
    return DiffSide(bundle={"image/png": base64.b64encode(file.getvalue()).decode()})
