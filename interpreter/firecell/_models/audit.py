"""The audit trail's entries, and the approvals that hooks ask for."""

import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from firecell._models.executions import Execution, FileChange, Process, Usage
from firecell._models.network import Contact


class Actor(Struct, kw_only=True):
    """The caller behind an entry. `key` names the credential, and is no secret.

    `protocol` is v1, jupyter, e2b or embedded.
    """

    tenant: str
    key: str
    protocol: str
    request_id: str


class Decision(Struct, kw_only=True):
    """A ruling on a submission or on its output.

    `stage` is before or after. `decision` is allow, deny or hold. `by` is a hook, a key, or firecell itself.
    """

    stage: str
    decision: str
    by: str
    reason: str | None = None


class AuditEntry(Struct, kw_only=True):
    """Something that happened in a sandbox. Most fields are set only where `event` is execution."""

    number: int = 0
    at: datetime.datetime
    sandbox_id: str
    tenant: str
    event: str
    caller: Actor | None = None
    details: dict[str, Any] = {}
    execution_id: str | None = None
    kind: str | None = None
    code: str | None = None
    status: str | None = None
    error: Annotated[str | None, Meta(description="The error's name.")] = None
    ended_at: datetime.datetime | None = None
    decisions: list[Decision] = []
    files: list[FileChange] = []
    processes: list[Process] = []
    network: list[Contact] = []
    usage: Usage | None = None


class AuditPage(Struct, kw_only=True):
    """A page of the audit trail. If there are more entries, send `next` as `after` to get them."""

    entries: list[AuditEntry]
    next: int | None


class AuditQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, le=2**53, description="The `next` of the page before.")] = 0
    limit: Annotated[int, Meta(ge=1, le=1000, description="The most entries. Large ones end a page early.")] = 200


class Submission(Struct, kw_only=True):
    """Something that a client wants evaluated. `kind` is cell, command, terminal, input, completion or inspection."""

    id: str
    kind: str
    code: str
    details: dict[str, Any] = {}


class Question(Struct, kw_only=True):
    """The document that a hook is given.

    After the run it has the `execution`, and for a Jupyter client the `messages` too.
    """

    format: int = 1
    stage: str
    sandbox_id: str
    tenant: str
    metadata: dict[str, str]
    env: Annotated[list[str], Meta(description="The names that the sandbox was created with.")] = []
    root: Annotated[bool, Meta(description="Any of the sandbox's code can become root.")] = False
    caller: Actor | None
    submission: Submission
    execution: Execution | None = None
    messages: list[Any] = []


class Approval(Struct, kw_only=True):
    """A submission or an output that waits for a person. `reason` is the hook's."""

    id: str
    created_at: datetime.datetime
    expires_at: datetime.datetime
    reason: str | None
    question: Question


class ApprovalInfo(Struct, kw_only=True):
    """The summary of an approval. `stage` is before or after, and `preview` is the start of the code."""

    id: str
    sandbox_id: str
    tenant: str
    execution_id: str
    stage: str
    kind: str
    preview: str
    reason: str | None
    expires_at: datetime.datetime


class ApprovalQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    sandbox: Annotated[str, Meta(description="Only this sandbox's.")] | None = None


class ApprovalAnswer(Struct, kw_only=True, forbid_unknown_fields=True):
    decision: Literal["allow", "deny"]
    reason: Annotated[str, Meta(max_length=1000, description="With a deny, the submitter is told it.")] | None = None
