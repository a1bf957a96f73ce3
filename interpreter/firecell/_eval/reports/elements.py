"""Build XML and HTML as trees, so that text can only ever be text."""

import re
from xml.etree.ElementTree import Element

from firecell._kernels.results import without_colour

# What XML 1.0 cannot hold, and the controls that mean nothing to a reader.
_UNFIT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def element(tag: str, text: str = "", /, **attributes: str) -> Element:
    """Make an element. An attribute whose name is a keyword in Python takes a trailing underscore, as in `class_`."""
    made = Element(tag, {name.rstrip("_").replace("_", "-"): _fit(value) for name, value in attributes.items()})
    made.text = _fit(text)
    return made


def add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    parent.append(child := element(tag, text, **attributes))
    return child


def cut_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters are only in the notebook]\n{text[-(limit // 2) :]}"


def _fit(text: str) -> str:
    return _UNFIT.sub("\ufffd", without_colour(text))
