"""A gateway's log, as lines of text or of JSON.

Callers add fields with `extra={"fields": {...}}`. What could quote a user goes in the field `detail`, which is written
only at the debug level. So are exceptions' messages, and what other libraries put into theirs. In all of those, the
values of `env` are masked for the sandbox that the field `sandbox` names, or else that the request is about.
"""

import datetime
import json
import logging
import re
import ssl
import traceback
from collections.abc import Callable

from firecell._audit.env_masking import EnvMasker, current_masker, masker_of
from firecell._cli.formatting import visible
from firecell._config.gateway import LogConfig
from firecell._models.callers import current_origin

_PLAIN = re.compile(r"[\w./:{}+-]+", re.ASCII)
_KEYS_SECRET = re.compile(r"(?<=fc[kt][0-9a-f]{16}_)[0-9a-f]+")
_FRAME = re.compile(r'Traceback \(most recent call last\):\n\Z|  File "')
_HIDDEN = "..."
_MAX_CAUSES = 8


def start_logging(config: LogConfig, mask: Callable[[str], str]) -> None:
    level = logging.getLevelNamesMapping()[config.level.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(config, mask))
    # Other libraries' debug lines hold whole headers.
    logging.basicConfig(level=max(level, logging.INFO), handlers=[handler])
    logging.getLogger("firecell").setLevel(level)
    # It would log each call to Firecracker.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    logging.captureWarnings(True)


class LogFormatter(logging.Formatter):
    def __init__(self, config: LogConfig, mask: Callable[[str], str]) -> None:
        super().__init__()
        self._is_json = config.format == "json"
        self._quotes_users = config.level == "debug"
        self._mask = mask

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: self._masked(value) for name, value in self._fields(record).items() if value is not None}
        if self._is_json:
            time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
            return json.dumps({"time": time, "level": record.levelname.lower(), **fields})
        message, trace = str(fields.pop("message")), str(fields.pop("traceback", ""))
        pairs = (f"{name}={_as_word(value)}" for name, value in fields.items())
        line = " ".join([self.formatTime(record), record.levelname, visible(message), *pairs])
        # Indented, so that no line of an exception's message can pass for a record.
        return "\n  ".join([line, *map(visible, trace.splitlines())])

    def _fields(self, record: logging.LogRecord) -> dict[str, object]:
        is_ours = record.name.partition(".")[0] == "firecell"
        fields: dict[str, object] = {
            "message": record.getMessage() if is_ours or self._quotes_users else _without_data(record)
        }
        if not is_ours:
            fields["logger"] = record.name
        if origin := current_origin.get():
            fields["request_id"] = origin.request_id
        fields.update(getattr(record, "fields", {}))
        detail, error = fields.pop("detail", None), record.exc_info and record.exc_info[1]
        if not self._quotes_users:
            return fields | {"traceback": error and _frames(error)}
        maskers = [one for one in (masker_of(str(fields.get("sandbox"))), current_masker.get()) if one]
        if not is_ours:
            fields["message"] = self._quoted(record.getMessage(), maskers)
        if detail is not None:
            fields["detail"] = self._quoted(str(detail), maskers)
        if error:
            parts = traceback.format_exception(error)
            fields["traceback"] = "".join(one if _FRAME.match(one) else self._quoted(one, maskers) for one in parts)
        return fields

    def _quoted(self, text: str, maskers: list[EnvMasker]) -> str:
        """Mask text that may quote a user. The operator's secrets go first, or a tenant's value could break one up."""
        text = str(self._masked(text))
        for masker in maskers:
            text = masker.text(text)
        return text

    def _masked(self, value: object) -> object:
        return value if isinstance(value, int | float) else _KEYS_SECRET.sub(_HIDDEN, self._mask(str(value)))


def _without_data(record: logging.LogRecord) -> str:
    """Return another library's message without its data.

    Tornado quotes a malformed request in an argument, and asyncio a callback's arguments in brackets.
    """
    message = str(record.msg)
    if record.args and isinstance(record.args, tuple):
        message %= tuple(map(_harmless, record.args))
    return re.split(r"[(\n]", message, maxsplit=1)[0]


def _harmless(argument: object) -> object:
    if isinstance(argument, ssl.SSLError):
        return getattr(argument, "reason", None) or "SSLError"
    if isinstance(argument, BaseException):
        return type(argument).__name__
    return argument if isinstance(argument, int | float) else _HIDDEN


def _frames(error: BaseException) -> str:
    """Format where an error and its causes were raised, without their messages."""
    chain = [error]
    while len(chain) < _MAX_CAUSES and (cause := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(cause)
    return "".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(one.__traceback__))}{type(one).__name__}\n"
        for one in reversed(chain)
    )


def _as_word(value: object) -> str:
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text)
