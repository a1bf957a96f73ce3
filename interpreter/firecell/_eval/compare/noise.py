"""Hide what differs from one run to the next. Every repeat is bounded, so the cost is linear."""

import re

_NUMBER = r"\d{1,12}(?:\.\d{1,20})?(?:e[-+]\d{1,3})?"
_UNITS = r"[nuµμm]?s|(?:nano|micro|milli)?seconds?|m?secs?"
_DURATION = rf"(?<![\w.])(?:\d{{1,4}}(?:d|h|min) ){{0,3}}{_NUMBER} ?(?:{_UNITS})\b"
_CLOCK = r"\d{1,4}:\d\d(?::\d\d)?(?:\.\d{1,9})?"

_NOISE = {
    "<cell>": (
        r"(?<![\w:~/\\.-])[\w:~/\\.-]{0,200}ipykernel_\d{1,10}[/\\]\d{1,20}\.py"
        r"|<ipython-input-\d{1,10}-[0-9a-f]{1,20}>"
    ),
    "<%time>": rf"CPU times: (?:user {_DURATION}, sys: {_DURATION}, )?total: {_DURATION}|^Wall time: {_DURATION}$",
    "<%timeit>": (
        rf"{_DURATION} (?:±|\+-) {_DURATION} per loop "
        rf"\(mean (?:±|\+-) std\. dev\. of \d{{1,9}} runs?, [\d,]{{1,15}} loops? each\)"
        rf"|^\d{{1,12}} loops?, best of \d{{1,9}}: {_DURATION} per loop"
    ),
    "[<progress>": rf"\[{_CLOCK}(?:<(?:{_CLOCK}|\?))?, {{1,4}}(?:{_NUMBER}|\?) ?\w{{1,12}}/\w{{1,12}}",
    "<keras>": rf"\b\d{{1,6}}s {_NUMBER}[um]?s/step",
}
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]{6,16}\b")
_BRACKET = re.compile(r"((?:<|&lt;)[A-Za-z_])|(?<!-)(?:>|&gt;)")
_MAX_REPR_CHARS = 300
_NUMPY_GENERATOR = re.compile(r"\b(?:Generator|RandomState)\(\w{1,20}\) at $")
_NOISE_PATTERNS = {name: re.compile(pattern) for name, pattern in _NOISE.items()}
_TEST_TIME = re.compile(
    r"(\d (?:passed|failed|skipped|x\w{6}|errors?|warnings?) in |^Ran \d{1,9} tests? in )[\d.]{1,20}s\b"
)
# Where a library is installed, and the line of it that warns, say nothing of the notebook.
_WARNING_PLACE = re.compile(r"^(?:[^\n]{0,300}[/\\])?([\w.-]{1,100}\.py):\d{1,9}(?=: \w{0,100}Warning: )")
# Whole lines that appear in some runs and not in others.
_SPORADIC_LINE = re.compile(
    r"The slowest run took [\d.]+ times longer than the fastest\. This could mean that an intermediate result .*"
    r"|(?:Compiler|Parser) +(?:time)?: [\d.]+ \S{1,2}"
    r"|Matplotlib is building the font cache; this may take a moment\."
)
_RANDOM_ID = re.compile(r"(?<![0-9a-f])(?:[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?![0-9a-f])")
# Such a value is noise only where it names an element, a script's variable or a part of a Bokeh document.
_NAMING = re.compile(
    r"""(?:(?<![\w-])id=|getElementById\(|\b(?:var|let|const|function) |"(?:docid|p\d{1,9})": ?)"""
    rf"""(?:\\?["']|&quot;)?[\w-]{{0,60}}?({_RANDOM_ID.pattern})"""
)
# What pandas and matplotlib name the parts of their markup.
_GENERATED_ID = re.compile(
    r"\bT_[0-9a-f]{5}(?![0-9a-f])"
    r"|(?:(?<=id=\")|(?<=#))(?:[mph]|image|C[0-9a-f]{1,8}_[0-9a-f]{1,8}_)[0-9a-f]{10}\b"
    r"|<dc:date>[^<]{0,40}|Matplotlib v[\w.+]{1,40}"
)

_ANY_DURATION = re.compile(_DURATION)
_BARE_TIMING = re.compile(rf"(?i:\b(elapsed(?: time)?|time taken|run ?time|took)[:= ]{{1,4}})(?:{_CLOCK}|{_NUMBER})$")


def mask_noise(line: str) -> str:
    line = _ADDRESS.sub(_masked_in_repr, line)
    for name, pattern in _NOISE_PATTERNS.items():
        line = pattern.sub(name, line)
    return _WARNING_PLACE.sub(r"\1", _TEST_TIME.sub(r"\1<time>", line))


def _masked_in_repr(address: re.Match[str]) -> str:
    before = address.string[max(0, address.start() - _MAX_REPR_CHARS) : address.start()]
    depth = 0
    for bracket in _BRACKET.finditer(before):
        depth = depth + 1 if bracket[1] else max(0, depth - 1)
    return "<address>" if depth or _NUMPY_GENERATOR.search(before) else address[0]


def mask_durations(line: str) -> str:
    return _ANY_DURATION.sub("<time>", _BARE_TIMING.sub(r"\1 <time>", line))


def mask_ids(markup: str) -> str:
    names = set(_NAMING.findall(markup))
    return _GENERATED_ID.sub("<id>", _RANDOM_ID.sub(lambda found: "<id>" if found[0] in names else found[0], markup))


def is_sporadic(line: str) -> bool:
    return bool(_SPORADIC_LINE.fullmatch(line))
