"""Masking of the values of a sandbox's variables, by their names, in what its guest reports.

A tenant chooses these values, so they are never looked for in what the host saw itself, nor in another sandbox's
reports. White space, quotes and backslashes are ignored on both sides, so a value is found however a shell quoted it or
split it into words.
"""

import contextlib
import functools
import itertools
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from urllib.parse import quote_plus

from msgspec.structs import replace

from firecell._audit.credentials import URL_PASSWORD, parts_of
from firecell._audit.masking import MASK, spellings
from firecell._models.audit import AuditEntry

MIN_SECRET_CHARS = 8
MAX_ERROR_NAME_CHARS = 200
_MAX_SECRET_CHARS = 2**14
_MIN_PART_CHARS = 4
_MAX_NAME_CHARS = 64
_MAX_REMEMBERED = 1024
# Linux keeps this much of a program's name.
_PROGRAM_NAME_CHARS = 15
# A step is one search or one match. Past this many for an entry, all that its guest reported is masked.
_MAX_STEPS, _CHARS_IN_A_STEP = 200_000, 1000
_IGNORED = " \t\r\n'\"\\"
_SQUEEZE = str.maketrans("", "", _IGNORED)

_Span = tuple[int, int, str]


class _Secret:
    def __init__(self, name: str, value: str) -> None:
        self.mask = f"[masked:{name[:_MAX_NAME_CHARS]}]"
        self._value = value

    @functools.cached_property
    def needles(self) -> set[str]:
        long = (part for part in parts_of(self._value) if len(part) >= MIN_SECRET_CHARS)
        spelled = (one for part in long for one in (*spellings(part), quote_plus(part, errors="replace")))
        return {needle for one in spelled if len(needle := one.translate(_SQUEEZE)) >= _MIN_PART_CHARS}


class EnvMasker:
    """The masker of one sandbox. It keeps the values of its `env`, and the latest of its cells' and commands'."""

    def __init__(self) -> None:
        # Both are replaced and never changed, because the trail's thread reads them.
        self._own: dict[str, _Secret] = {}
        self._recent: dict[str, _Secret] = {}

    def __bool__(self) -> bool:
        return bool(self._own or self._recent)

    def keep(self, env: Mapping[str, str]) -> None:
        self._own = _secrets_in(env) | self._own

    def remember(self, env: Mapping[str, str] | None) -> None:
        if env:
            self._add_recent(_secrets_in(env))

    def inherit(self, parent: "EnvMasker") -> None:
        self._add_recent(parent._recent)

    def text(self, text: str) -> str:
        with contextlib.suppress(_TooCostly):
            return self._search([text]).words([text], is_cut=False)[0]
        return MASK

    def entry(self, entry: AuditEntry) -> AuditEntry:
        """Mask the paths, the commands, the error's name and the guest's part of the reason for an end."""
        # The host names what ended a command, and a cell that timed out or died.
        is_guests = entry.kind not in ("command", "terminal") and entry.status not in ("timeout", "died", "denied")
        error = entry.error if is_guests else None
        cause, colon, words = str(entry.details.get("reason")).partition(": ")
        if entry.event == "ended" and colon:
            return replace(entry, details={**entry.details, "reason": f"{cause}: {self.text(words)}"})
        if not (error or entry.files or entry.processes):
            return entry
        paths, commands = [one.path for one in entry.files], [one.command for one in entry.processes]
        try:
            search = self._search([error or "", *paths, *map("".join, commands)])
            error = error and search.words([error], is_cut=len(error) >= MAX_ERROR_NAME_CHARS)[0]
            paths = [search.words([path], is_cut=False)[0] for path in paths]
            commands = [search.command(command) for command in commands]
        except _TooCostly:
            error, paths, commands = error and MASK, [MASK] * len(paths), [[MASK]] * len(commands)
        return replace(
            entry,
            error=error or entry.error,
            files=[replace(one, path=path) for one, path in zip(entry.files, paths, strict=True)],
            processes=[replace(one, command=command) for one, command in zip(entry.processes, commands, strict=True)],
        )

    def _add_recent(self, secrets: dict[str, _Secret]) -> None:
        older = [pair for pair in self._recent.items() if pair[0] not in secrets]
        self._recent = dict([*older, *secrets.items()][-_MAX_REMEMBERED:])

    def _search(self, texts: Iterable[str]) -> "_Search":
        return _Search((self._recent | self._own).values(), "\0".join(texts).translate(_SQUEEZE))


class _TooCostly(Exception):
    pass


class _Search:
    """A search in the parts of one text, `whole`, from which the ignored characters have been removed.

    Its cost is bounded, since all tenants share a thread.
    """

    def __init__(self, secrets: Iterable[_Secret], whole: str) -> None:
        self._steps_left = _MAX_STEPS
        self._masks: dict[str, str] = {}
        for secret in secrets:
            self._spend(len(secret.needles), whole)
            self._masks |= {needle: secret.mask for needle in secret.needles if needle[:_MIN_PART_CHARS] in whole}

    def command(self, words: Sequence[str]) -> list[str]:
        is_cut = bool(words) and words[-1].endswith("…")
        if is_cut:
            *masked, last = self.words([*words[:-1], words[-1][:-1]], is_cut=True)
            masked.append(f"{last}…")
        else:
            masked = self.words(words, is_cut=len(words) == 1 and len(words[0].encode()) == _PROGRAM_NAME_CHARS)
        return [URL_PASSWORD.sub(_without_password, word) for word in masked]

    def words(self, words: Sequence[str], is_cut: bool) -> list[str]:
        """Mask words. A value that spans several is masked in the first, and those with only its rest are dropped."""
        spans = sorted(self._spans("".join(words).translate(_SQUEEZE), is_cut), key=lambda one: (one[0], -one[1]))
        if not spans:
            return list(words)
        text = "\0".join(word.replace("\0", "\ufffd") for word in words)
        self._spend(len(text) // 10)
        breaks = {end - 1 for end in itertools.accumulate(len(word) + 1 for word in words)}
        places = [place for place, char in enumerate(text) if char not in _IGNORED and place not in breaks]
        pieces, done = [], 0
        for start, end, mask in spans:
            if places[end - 1] >= done:
                pieces += [text[done : places[start]], mask]
                done = places[end - 1] + 1
        return "".join([*pieces, text[done:]]).split("\0")

    def _spans(self, text: str, is_cut: bool) -> Iterator[_Span]:
        self._spend(len(self._masks), text)
        for needle, mask in self._masks.items():
            place = text.find(needle)
            while place >= 0:
                self._spend(1)
                yield place, place + len(needle), mask
                place = text.find(needle, place + len(needle))
            place = text.find(needle[:_MIN_PART_CHARS], max(0, len(text) - len(needle))) if is_cut else -1
            while place >= 0 and not needle.startswith(text[place:]):
                self._spend(1)
                place = text.find(needle[:_MIN_PART_CHARS], place + 1)
            if place >= 0:
                yield place, len(text), mask

    def _spend(self, steps: int, on_text: str = "") -> None:
        self._steps_left -= steps * (1 + len(on_text) // _CHARS_IN_A_STEP)
        if self._steps_left < 0:
            raise _TooCostly


_by_sandbox: weakref.WeakValueDictionary[str, EnvMasker] = weakref.WeakValueDictionary()
# For a record of the log that names no sandbox.
current_masker: ContextVar[EnvMasker | None] = ContextVar("current_masker", default=None)


def masker_of(sandbox_id: str) -> EnvMasker:
    """Return a sandbox's masker, which is the same one for as long as anything holds it."""
    return _by_sandbox.setdefault(sandbox_id, EnvMasker())


def _secrets_in(env: Mapping[str, str]) -> dict[str, _Secret]:
    kept = ((name, value[:_MAX_SECRET_CHARS]) for name, value in env.items() if len(value) >= MIN_SECRET_CHARS)
    return {value: _Secret(name, value) for name, value in kept}


def _without_password(url: re.Match[str]) -> str:
    return url[0] if url[2].startswith("[masked") else f"{url[1]}{MASK}@"
