"""The errors that a request can raise. A cell that fails raises none: its Execution reports the failure."""

from typing import ClassVar


class FirecellError(Exception):
    """The base of every error. `code` and `status` are what the gateway's problem document carries."""

    code: ClassVar[str] = "internal-error"
    status: ClassVar[int] = 500


class InvalidRequest(FirecellError, ValueError):
    code = "invalid-request"
    status = 400


class Unauthorized(FirecellError):
    code = "unauthorized"
    status = 401


class Forbidden(FirecellError):
    """The key or token is good, but this takes the operator's token or the key of the sandbox's owner."""

    code = "forbidden"
    status = 403


class NetworkNotPermitted(FirecellError):
    """The policy opens more than the operator permits, or than the caller or a checkpoint has. Nothing was changed."""

    code = "network-not-permitted"
    status = 403


class KeyNotFound(FirecellError, LookupError):
    """The key or token never existed, was revoked or has expired."""

    code = "key-not-found"
    status = 404


class SandboxNotFound(FirecellError, LookupError):
    """The sandbox never existed, was destroyed, expired or failed."""

    code = "sandbox-not-found"
    status = 404


class FileNotFound(FirecellError, FileNotFoundError):
    code = "file-not-found"
    status = 404


class ExecutionNotFound(FirecellError, LookupError):
    """The sandbox never ran the execution, or no longer keeps its record. The message says which."""

    code = "execution-not-found"
    status = 404


class CommandNotFound(FirecellError, LookupError):
    """The sandbox never ran the command, no longer keeps its record, or was restored from a snapshot without it."""

    code = "command-not-found"
    status = 404


class CommandDenied(FirecellError):
    """The operator's hooks refuse the command, its terminal or its input. Nothing was run or written."""

    code = "command-denied"
    status = 403


class ContextNotFound(FirecellError, LookupError):
    """The sandbox never had the context, or the context was removed or rolled back."""

    code = "context-not-found"
    status = 404


class LanguageUnavailable(FirecellError):
    """The sandbox's image has no kernel for the language."""

    code = "language-unavailable"
    status = 409


class TableNotFound(FirecellError, LookupError):
    """The handle is unknown, its table was evicted by newer ones, or its kernel has ended."""

    code = "table-not-found"
    status = 404


class CheckpointNotFound(FirecellError, LookupError):
    code = "checkpoint-not-found"
    status = 404


class ApprovalNotFound(FirecellError, LookupError):
    """The approval was decided, timed out or was withdrawn, or never existed."""

    code = "approval-not-found"
    status = 404


class NodeNotFound(FirecellError, LookupError):
    code = "node-not-found"
    status = 404


class VariablesNotCarried(FirecellError):
    """A copy would lack what the message names, and that loss was not accepted. No copy was made."""

    code = "variables-not-carried"
    status = 409


class SnapshotUnusable(FirecellError):
    """A checkpoint or a paused sandbox is damaged, or does not suit this host. Its files can still be exported."""

    code = "snapshot-unusable"
    status = 409


class SandboxPaused(FirecellError):
    """The sandbox is paused, and was made with `auto_resume` off. Resume it first."""

    code = "sandbox-paused"
    status = 409


class FileExists(FirecellError, FileExistsError):
    code = "file-exists"
    status = 409


class IdempotencyKeyReused(FirecellError, ValueError):
    """The key was already used in this sandbox for a different request. Nothing was run."""

    code = "idempotency-key-reused"
    status = 422


class RequestTooLarge(FirecellError):
    code = "request-too-large"
    status = 413


class CapacityExceeded(FirecellError):
    """No room for another sandbox, or too many cells waiting in one. Try again after `retry_after` seconds."""

    code = "capacity-exceeded"
    status = 429

    def __init__(self, *args: object, retry_after: int = 1) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


class QuotaExceeded(CapacityExceeded):
    """The tenant would hold too much. The message names the quota."""

    code = "quota-exceeded"


class RateLimited(CapacityExceeded):
    """The tenant asks too often. Nothing was done, so the same request can be sent again."""

    code = "rate-limited"


class SandboxFailed(FirecellError):
    """The sandbox did not start, stopped answering or broke the protocol."""

    code = "sandbox-failed"
    status = 502


class PortUnreachable(FirecellError):
    """No server in the sandbox has that port, or its reply is late or is not HTTP."""

    code = "port-unreachable"
    status = 502


class InstallFailed(FirecellError):
    """pip failed. The message has what the network policy refused, and the end of pip's output."""

    code = "install-failed"
    status = 422


class NodeLost(SandboxFailed):
    """The cluster's node that had the sandbox has died, or cannot be reached."""

    code = "node-lost"


class BackendUnavailable(FirecellError):
    """This machine cannot isolate code in the way that was asked for. The message gives the remedy."""

    code = "backend-unavailable"
    status = 503


class DataUnavailable(FirecellError):
    """A data source cannot be read, or is larger than its operator allows. The message gives the cause."""

    code = "data-unavailable"
    status = 503


class DiskFull(FirecellError):
    code = "disk-full"
    status = 507


class GatewayUnreachable(FirecellError, ConnectionError):
    """The connection to the gateway could not be made, or broke."""

    code = "gateway-unreachable"
    status = 503


def ended_error(reason: str) -> SandboxFailed:
    return SandboxFailed(f"the sandbox ended: {reason}")


def error_for_code(code: str) -> type[FirecellError]:
    kinds = (*FirecellError.__subclasses__(), *CapacityExceeded.__subclasses__(), *SandboxFailed.__subclasses__())
    return next((kind for kind in kinds if kind.code == code), FirecellError)
