"""Hide what differs from one run to the next. Every repeat is bounded, so the cost is linear."""

import re

_NUMBER = r"\d{1,12}(?:\.\d{1,20})?(?:e[-+]\d{1,3})?"
_UNITS = r"[nuµμm]?s|(?:nano|micro|milli)?seconds?|m?secs?"
_DURATION = rf"(?<![\w.])(?:\d{{1,4}}(?:d|h|min) ){{0,3}}{_NUMBER} ?(?:{_UNITS})\b"
_CLOCK = r"\d{1,4}:\d\d(?::\d\d)?(?:\.\d{1,9})?"

_NOISE = {
    "<address>": r"(?<= at )0x[0-9a-fA-F]{6,16}\b",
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
_NOISE_PATTERNS = {name: re.compile(pattern) for name, pattern in _NOISE.items()}
_TEST_TIME = re.compile(
    r"(\d (?:passed|failed|skipped|x\w{6}|errors?|warnings?) in |^Ran \d{1,9} tests? in )[\d.]{1,20}s\b"
)
# Where a library is installed, and the line of it that warns, say nothing of the notebook.
_WARNING_PLACE = re.compile(r"^(?:[^\n]{0,300}[/\\])?([\w.-]{1,100}\.py):\d{1,9}(?=: \w{0,100}Warning: )")
# Whole lines that come or not by chance.
_CHANCE_LINE = re.compile(
    r"The slowest run took [\d.]+ times longer than the fastest\. This could mean that an intermediate result .*"
    r"|(?:Compiler|Parser) +(?:time)?: [\d.]+ \S{1,2}"
    r"|Matplotlib is building the font cache; this may take a moment\."
)
# What pandas, Altair, folium, Plotly and matplotlib name the parts of their markup.
_GENERATED_ID = re.compile(
    r"\bT_[0-9a-f]{5}(?![0-9a-f])|(?<=[a-z][_-])[0-9a-f]{32}\b|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|(?:(?<=id=\")|(?<=#))(?:[mph]|image|C[0-9a-f]{1,8}_[0-9a-f]{1,8}_)[0-9a-f]{10}\b"
    r"|<dc:date>[^<]{0,40}|Matplotlib v[\w.+]{1,40}"
)

_ANY_DURATION = re.compile(_DURATION)
_BARE_TIMING = re.compile(rf"(?i:\b(elapsed(?: time)?|time taken|run ?time|took)[:= ]{{1,4}})(?:{_CLOCK}|{_NUMBER})$")


def mask_noise(line: str) -> str:
    for name, pattern in _NOISE_PATTERNS.items():
        line = pattern.sub(name, line)
    return _WARNING_PLACE.sub(r"\1", _TEST_TIME.sub(r"\1<time>", line))


def mask_durations(line: str) -> str:
    return _ANY_DURATION.sub("<time>", _BARE_TIMING.sub(r"\1 <time>", line))


def mask_ids(markup: str) -> str:
    return _GENERATED_ID.sub("<id>", markup)


def is_chance(line: str) -> bool:
    return bool(_CHANCE_LINE.fullmatch(line))
