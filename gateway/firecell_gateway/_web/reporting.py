"""Give each request an id, and report it once. Its path and query may hold file names and tokens, and are left out."""

import functools
import logging
import re
import secrets
from types import TracebackType
from typing import NamedTuple

from tornado.web import HTTPError, RequestHandler

from firecell._models.callers import Caller
from firecell._util.tasks import TaskScope

# nginx's status for a client that hung up.
_CLIENT_LEFT = 499
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:=+/-]{0,127}")
_SANDBOX_ID = re.compile(r"sb[0-9a-f]{20}")
_POLLED = ("/healthz", "/metrics")

_log = logging.getLogger("firecell")


class RequestReport(NamedTuple):
    method: str
    route: str
    status: int
    seconds: float
    tenant: str | None
    problem: str | None


class ReportingHandler(RequestHandler):
    """The base of every handler. It logs each request, and reports it to the application's `on_report`."""

    caller: Caller | None = None
    route_path = "unknown"
    problem_code: str | None = None
    path_kwargs: dict[str, str] = {}  # noqa: RUF012
    _is_reported = False

    @property
    def tasks(self) -> TaskScope:
        """The server's scope, which owns whatever a handler starts."""
        tasks: TaskScope = self.settings["tasks"]
        return tasks

    @functools.cached_property
    def request_id(self) -> str:
        given = self.request.headers.get("X-Request-Id", "")
        return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(12)

    def set_default_headers(self) -> None:
        self.set_header("Server", "firecell")
        self.set_header("X-Request-Id", self.request_id)

    def on_finish(self) -> None:
        self._report(self.get_status())

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._report(self.get_status() if self.problem_code else _CLIENT_LEFT)

    def log_exception(
        self, typ: type[BaseException] | None, value: BaseException | None, tb: TracebackType | None
    ) -> None:
        """Log a failure without the request's address, which Tornado's own method would quote."""
        if not isinstance(value, HTTPError):
            _log.error("a request failed", exc_info=value, extra={"fields": self._fields()})

    def _report(self, status: int) -> None:
        if self._is_reported:
            return
        self._is_reported = True
        method = self.request.method if self.request.method in self.SUPPORTED_METHODS else "OTHER"
        seconds = self.request.request_time()
        is_routine = self.route_path in _POLLED and status == 200
        level = logging.WARNING if status >= 500 else logging.DEBUG if is_routine else logging.INFO
        outcome = {"method": method, "status": status, "problem": self.problem_code, "ms": round(seconds * 1000, 1)}
        _log.log(level, "request", extra={"fields": {**self._fields(), **outcome}})
        tenant = self.caller.tenant if self.caller else None
        self.settings["on_report"](RequestReport(method, self.route_path, status, seconds, tenant, self.problem_code))

    def _fields(self) -> dict[str, object]:
        named = self.path_kwargs.get("id", "")
        return {
            "request_id": self.request_id,
            "tenant": self.caller and self.caller.tenant,
            "key": self.caller and self.caller.key,
            "client": self.request.remote_ip,
            "route": self.route_path,
            "sandbox": named if _SANDBOX_ID.fullmatch(named) else None,
        }
