"""Turn HTML, Markdown and text into forms that a page can take in as HTML, and typeset, without running anything."""

import functools
import html
import re

import nh3
from markdown_it import MarkdownIt

# For one message, as it holds up the event loop. HTML past this is framed, and Markdown is shown as its source.
MAX_CLEANED_CHARS = 2**19
_MARKDOWN_COST = 16
_MAX_TABLE_CELLS = 20_000

_VOID = {"br", "col", "hr", "img"}
# A parser opens these again, attributes and all, wherever a block has closed them early.
_FORMATTING = {"a", "b", "big", "code", "em", "font", "i", "s", "small", "strike", "strong", "tt", "u"}
_TABLE_PARTS = {
    "table": {"caption", "colgroup", "col", "thead", "tbody", "tfoot", "tr"},
    "colgroup": {"col"},
    "tr": {"td", "th"},
    **{section: {"tr"} for section in ("thead", "tbody", "tfoot")},
}
_IN_TABLES = set().union(*_TABLE_PARTS.values())
_TAGS = {
    *_VOID,
    *_FORMATTING,
    *("abbr", "blockquote", "center", "cite", "dd", "del", "details", "div", "dl", "dt", "figcaption", "figure", "h1"),
    *("h2", "h3", "h4", "h5", "h6", "ins", "kbd", "li", "mark", "meter", "ol", "p", "pre", "progress", "q", "samp"),
    *("section", "span", "style", "sub", "summary", "sup", "ul", "var"),
    *_TABLE_PARTS,
    *_IN_TABLES,
}
_ATTRIBUTES = {
    *("align", "alt", "bgcolor", "border", "class", "color", "colspan", "dir", "halign", "height", "id", "max", "min"),
    *("open", "rowspan", "scope", "size", "span", "start", "style", "title", "valign", "value", "width"),
}

_OPENER = re.compile(r"<(?=[A-Za-z/!?])")
# MathJax makes links of these, and its check of their scheme misses one with a tab in it.
_TEX_LINK = re.compile(r"\\(?=href|mmlToken)")
_WORD_JOINER = "\u2060"
_TOKEN = re.compile(
    r"<!--[^<>]*-->"
    r"|<style(?: scoped| type=\"text/css\")*+>(?P<sheet>[^<]*+)</style>"
    r"|<(?P<end>/?)(?P<name>[a-z][a-z0-9]*+)"
    r"(?P<attributes>(?:\s++[\w:-]++(?:\s*+=\s*+(?:\"[^\"<]*+\"|'[^'<]*+'|[^\s\"'<>]++))?+){0,32}+)\s*+/?>",
    re.IGNORECASE | re.ASCII,
)
_HANDLER = re.compile(r"\son\w++\s*+=", re.IGNORECASE)
# The rules of a DataFrame and of a Styler, which reach nothing but their tables.
_SELECTOR = r"\s*+(?:\.dataframe|#T_)(?:[\w\s.#:>*-]|\([\w\s+-]*+\))*+"
_TABLE_RULES = re.compile(rf"(?:{_SELECTOR}(?:,{_SELECTOR})*+\{{[^{{}}]*+\}})*+\s*+")
_FUNCTIONS = ("rgb", "rgba", "hsl", "hsla", "var", "calc", "linear-gradient", "nth-child")
_UNSAFE_CSS = re.compile(
    rf"[\\@&]|/\*|position\s*+:(?!\s*+(?:sticky|relative))|{''.join(f'(?<!{name})' for name in _FUNCTIONS)}\(",
    re.IGNORECASE,
)

# Without `allow-same-origin` the frame is a stranger to the page, and to the server behind it.
_FRAME_START = (
    '<iframe sandbox="allow-scripts" referrerpolicy="no-referrer" '
    'style="width:100%;height:480px;border:0;resize:vertical;background:white" srcdoc="'
)
_FRAME_END = '"></iframe>'
_FRAMED = re.compile(f'{re.escape(_FRAME_START)}[^"<]*+{re.escape(_FRAME_END)}')

# JupyterLab puts formulas back into finished HTML, so a quote in one can end an attribute of a bare link.
_ACTIVE_MARKDOWN = re.compile(r'<[A-Za-z/!?]|"|\]\s*+[(:]|@@|mermaid', re.IGNORECASE)
_FORMULA = re.compile(r"\$\$[^$]++\$\$|\$[^$\n]++\$")
_PLACEHOLDER = "\ue000"


def neutralize_tags(text: str) -> str:
    """Return text that looks the same, but in which nothing is a tag."""
    return without_tex_links(_OPENER.sub(f"<{_WORD_JOINER}", text))


def without_tex_links(text: str) -> str:
    return _TEX_LINK.sub(rf"\\{_WORD_JOINER}", text)


def is_plain_markdown(source: str) -> bool:
    """Say whether no renderer could make a tag, or a link of the author's choosing, of this source."""
    return not (_ACTIVE_MARKDOWN.search(source) or "href" in source or "mmlToken" in source or "&" in source)


class MarkupSanitizer:
    """One message's sanitizer and its budget. Its output passes again unchanged, as from a gateway to a provisioner."""

    def __init__(self) -> None:
        self._chars_left = MAX_CLEANED_CHARS

    def sanitize_html(self, source: str) -> str:
        """Clean simple HTML, and put any other in a sandboxed frame."""
        if _FRAMED.fullmatch(source):
            return source
        if not (_OPENER.search(source) or "\\" in source or "&" in source):
            return source
        if self._can_afford(len(source)) and _is_simple(source):
            return without_tex_links(_cleaner().clean(source))
        return _framed(source)

    def render_markdown(self, source: str) -> str:
        if not self._can_afford(_MARKDOWN_COST * (len(source) + 64)):
            return _framed(f'<pre style="white-space:pre-wrap">{html.escape(source, quote=False)}</pre>')
        source = source.replace(_PLACEHOLDER, "")
        formulas = iter(_FORMULA.findall(source))
        lines = source.splitlines()
        # Short rows are filled up, and each use of a reference repeats it.
        has_few_cells = len(lines) * max((line.count("|") for line in lines), default=0) <= _MAX_TABLE_CELLS
        rendered = _parser(has_few_cells).render(_FORMULA.sub(_PLACEHOLDER, source))
        return self.sanitize_html(re.sub(_PLACEHOLDER, lambda _: html.escape(next(formulas, "")), rendered))

    def _can_afford(self, chars: int) -> bool:
        if chars > self._chars_left:
            return False
        self._chars_left -= chars
        return True


def _framed(source: str) -> str:
    return _FRAME_START + source.replace("&", "&amp;").replace('"', "&quot;").replace("<", "&lt;") + _FRAME_END


def _is_simple(source: str) -> bool:
    """Say whether cleaning would keep its looks and take linear time. On deep nesting, a parser's time is cubic."""
    opened = [("", 0)]
    work_left, position = 4 * len(source) + 2000, 0
    while opener := _OPENER.search(source, position):
        if not (token := _TOKEN.match(source, opener.start())):
            return False
        innermost, weight = opened[-1]
        if _is_misplaced(source[position : opener.start()], token, innermost):
            return False
        position, name, sheet = token.end(), (token["name"] or "").lower(), token["sheet"]
        if sheet and (_UNSAFE_CSS.search(sheet) or not _TABLE_RULES.fullmatch(sheet)):
            return False
        if name and (name not in _TAGS or name == "style" or _HANDLER.search(token["attributes"])):
            return False
        if token["end"]:
            if name == innermost:
                opened.pop()
        elif name and name not in _VOID:
            opened.append((name, weight + (8 + len(token[0]) // 8 if name in _FORMATTING else 1)))
        if (work_left := work_left - weight) < 0:
            return False
    return True


def _is_misplaced(text: str, token: re.Match[str], innermost: str) -> bool:
    """Detect what does not belong in a table. A parser moves that out, and searches for the place each time."""
    name = (token["name"] or "").lower()
    if innermost in _TABLE_PARTS and text.strip(" \t\r\n"):
        return True
    if token["end"]:
        return name != innermost and (name in _IN_TABLES or innermost in _TABLE_PARTS)
    return name not in _TABLE_PARTS[innermost] if innermost in _TABLE_PARTS else name in _IN_TABLES


def _attribute(_: str, name: str, value: str) -> str | None:
    is_refused = (
        "<" in value
        # An id becomes a global of the page.
        or (name == "id" and not value.startswith("T_"))
        or (name == "style" and _UNSAFE_CSS.search(value))
        or (name == "href" and not value.lower().startswith(("http://", "https://", "mailto:")))
    )
    return None if is_refused else value


@functools.cache
def _cleaner() -> nh3.Cleaner:
    return nh3.Cleaner(
        tags=_TAGS,
        clean_content_tags={"script"},
        attributes={"*": _ATTRIBUTES, "a": {"href"}, "img": {"src"}},
        attribute_filter=_attribute,
        url_schemes={"http", "https", "mailto", "data"},
        # It would name a file on the user's Jupyter server.
        url_relative="deny",
    )


@functools.cache
def _parser(with_tables: bool) -> MarkdownIt:
    return MarkdownIt().disable("reference").enable(["strikethrough", *["table"] * with_tables])
