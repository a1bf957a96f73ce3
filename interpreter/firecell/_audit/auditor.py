"""The auditor of one sandbox. Whatever evaluates a client's text opens an admission here first."""

import asyncio
import contextlib
import datetime
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from firecell._audit.admission import Admission
from firecell._audit.env_masking import current_masker, masker_of
from firecell._audit.services import AuditServices
from firecell._models.audit import Actor, AuditEntry, Submission
from firecell._models.callers import OPERATOR, RequestOrigin, current_origin
from firecell._models.contexts import MAIN_CONTEXT
from firecell._models.sandboxes import SandboxInfo, SandboxRequest
from firecell._models.stored import StoredSandbox

_DESCRIPTION = ("backend", "limits", "network", "data", "metadata", "expires_at", "root")
_EMBEDDER = RequestOrigin(caller=OPERATOR, protocol="embedded", request_id="")


def record_event(services: AuditServices, sandbox_id: str, tenant: str, event: str, **details: object) -> None:
    """Record what the current caller did with something that may have outlived its sandbox."""
    now, caller = datetime.datetime.now(datetime.UTC), _actor(services)
    entry = AuditEntry(at=now, sandbox_id=sandbox_id, tenant=tenant, event=event, caller=caller, details=details)
    services.trail.put(uuid.uuid4().hex, entry)


class Auditor:
    """The writer of one sandbox's audit entries, and the owner of its open admissions."""

    def __init__(self, services: AuditServices, stored: Callable[[], StoredSandbox]) -> None:
        self.services = services
        self._stored = stored
        self.env_masker = masker_of(stored().id)
        self.env_masker.keep(stored().env)
        self._admissions: set[Admission] = set()
        self._hook_lock = asyncio.Lock()
        self._has_ended = False
        self._destroyer: Actor | None = None

    def record(self, event: str, **details: object) -> None:
        """Record something that the current caller did."""
        self.record_entry(event, caller=_actor(self.services), details=msgspec.to_builtins(details))

    @contextlib.contextmanager
    def recording(self, event: str, **details: object) -> Iterator[dict[str, object]]:
        """Record work that may fail halfway, with its outcome. The block may add to the details."""
        status, error = "ok", None
        try:
            yield details
        except BaseException as failure:
            status, error = (
                ("error", type(failure).__name__) if isinstance(failure, Exception) else ("interrupted", None)
            )
            raise
        finally:
            self.record_entry(
                event, caller=_actor(self.services), details=msgspec.to_builtins(details), status=status, error=error
            )

    def open_entry(self, event: str) -> Callable[..., None]:
        """Return a function that writes one entry's details as they change. Its second call adds an end time."""
        key, entry, is_new = uuid.uuid4().hex, self._entry(event, caller=_actor(self.services)), True

        def write(**details: object) -> None:
            nonlocal is_new
            ended_at, is_new = None if is_new else datetime.datetime.now(datetime.UTC), False
            changed = msgspec.structs.replace(entry, details=msgspec.to_builtins(details), ended_at=ended_at)
            self.services.trail.put(key, changed)

        return write

    def record_entry(self, event: str, **fields: Any) -> None:
        """Write an entry with exactly these fields, and so with no caller unless one is given."""
        self.services.trail.put(uuid.uuid4().hex, self._entry(event, **fields), self.env_masker)

    def record_created(self, info: SandboxInfo, request: SandboxRequest, parent_id: str | None) -> None:
        """Record the sandbox's start. The values of its variables may be secret, and are left out."""
        self.env_masker.keep(self._stored().env)
        if parent_id:
            self.env_masker.inherit(masker_of(parent_id))
        described = {name: value for name, value in msgspec.structs.asdict(info).items() if name in _DESCRIPTION}
        asked = {"env": sorted(self._stored().env), "checkpoint": request.checkpoint, "forked_from": parent_id}
        self.record("created", **{name: value for name, value in (described | asked).items() if value})

    def open_admission(self, submission: Submission, keeps_code: bool = True) -> Admission:
        if current_origin.get():
            current_masker.set(self.env_masker)
        entry = self._entry(
            "execution",
            caller=_actor(self.services),
            details=submission.details,
            execution_id=submission.id,
            kind=submission.kind,
            code=submission.code if keeps_code else None,
        )
        admission = Admission(self.services, submission, entry, self._stored(), self._hook_lock)
        self._admissions.add(admission)
        admission.on_close = self._admissions.discard
        if self._has_ended:
            admission.cancel("the sandbox ended", for_good=True)
        return admission

    def held(self) -> set[str]:
        """Return the ids of the submissions that wait for approval."""
        return {admission.id for admission in self._admissions if admission.is_held}

    def interrupt(self, context_id: str = MAIN_CONTEXT) -> None:
        for admission in self._admissions:
            if admission.context_id == context_id:
                admission.cancel("it was interrupted while it waited")

    def withdraw(self, submission_id: str) -> None:
        for admission in self._admissions:
            if admission.id == submission_id:
                admission.withdraw("its client went away while it waited")

    def remember_destroyer(self) -> None:
        """Name the current caller in the entry for the sandbox's end.

        `end` cannot take it from the context, since a timer's context still names whoever set the timer.
        """
        self._destroyer = _actor(self.services)

    def end(self, reason: str | None) -> None:
        self.record_entry("ended", caller=self._destroyer, details={"reason": reason})
        self._has_ended = True
        for admission in self._admissions:
            admission.cancel("the sandbox ended", for_good=True)

    def _entry(self, event: str, **fields: Any) -> AuditEntry:
        stored, now = self._stored(), datetime.datetime.now(datetime.UTC)
        return AuditEntry(at=now, sandbox_id=stored.id, tenant=stored.tenant, event=event, **fields)


def _actor(services: AuditServices) -> Actor | None:
    if origin := current_origin.get() or (_EMBEDDER if services.is_embedded else None):
        caller = origin.caller
        return Actor(tenant=caller.tenant, key=caller.key, protocol=origin.protocol, request_id=origin.request_id)
    return None
