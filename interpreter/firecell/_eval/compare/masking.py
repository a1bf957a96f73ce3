"""Hide what differs from one run to the next in a line of text. Every repeat is bounded, so the cost is linear."""

import re

MASKED = "addresses or timings, which are masked"

_NUMBER = r"\d{1,12}(?:\.\d{1,20})?(?:e[-+]\d{1,3})?"
_SHORT_UNITS = r"[nuµμm]s|(?:nano|micro|milli)seconds?|msecs?"
_LONG_UNITS = r"s|secs?|seconds?"
_START = r"(?<![\w.])"
_DURATION = rf"{_START}(?:\d{{1,4}}(?:h|min) ){{0,2}}{_NUMBER} ?(?:{_SHORT_UNITS}|{_LONG_UNITS})\b"
_CLOCK = r"\d{1,4}:\d\d(?::\d\d)?(?:\.\d{1,9})?"

_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]{6,16}\b|\b0x(?:0000)?(?:7[ef]|5[56])[0-9a-fA-F]{10}\b")
_CELL_FILE = re.compile(r"ipykernel_\d{1,10}[/\\]\d{1,20}\.py|<ipython-input-\d{1,10}-[0-9a-f]{1,20}>")
_TIMEIT = re.compile(r"per loop \(mean ± std\. dev\. of \d|loops?, best of \d")
_PROGRESS = re.compile(rf"\[{_CLOCK}(?:<(?:{_CLOCK}|\?))?, {{1,4}}(?:{_NUMBER}|\?) ?\w{{1,12}}/\w{{1,12}}")
# Seconds are often data, such as a lap's, so they count as a timing only beside one of these words.
_ABOUT_TIME = re.compile(r"\b(?:times?|timing|took|taken|elapsed|runtime|in|after|eta)\b", re.IGNORECASE)
_ANY_DURATION = re.compile(_DURATION)
_SHORT_DURATION = re.compile(rf"{_START}{_NUMBER} ?(?:{_SHORT_UNITS})\b")
_BARE_TIMING = re.compile(
    rf"(?i:\b(elapsed(?: time)?|time taken|run ?time|took)[:= ]{{1,4}})(?:{_CLOCK}|\d{{1,12}}\.\d{{1,20}}(?:e-\d\d)?)$"
)


def mask(line: str) -> str:
    if _TIMEIT.search(line):
        return "<time> per loop"
    line = _CELL_FILE.sub("<cell>", mask_addresses(line))
    line = _BARE_TIMING.sub(r"\1 <time>", _PROGRESS.sub("[<time>", line))
    return (_ANY_DURATION if _ABOUT_TIME.search(line) else _SHORT_DURATION).sub("<time>", line)


def mask_addresses(line: str) -> str:
    return _ADDRESS.sub("<address>", line)
