"""The identity of a request's caller, for access checks and audit records below the routes."""

from contextvars import ContextVar

from msgspec import Struct

DEFAULT_TENANT = "default"


class Caller(Struct, kw_only=True, frozen=True):
    """An authenticated caller.

    `key` names the credential, and is no secret. `sandbox_id` is set if the credential is valid for only that sandbox.
    """

    tenant: str
    key: str
    is_operator: bool = False
    sandbox_id: str | None = None
    # Its credential is of a kind that is handed on to strangers, as a link is.
    is_third_party: bool = False

    def may_access(self, tenant: str, sandbox_id: str) -> bool:
        """Return whether the caller may see that tenant's sandbox, with its checkpoints and records."""
        return self.is_operator or (tenant == self.tenant and self.sandbox_id in (None, sandbox_id))


class RequestOrigin(Struct, kw_only=True, frozen=True):
    """The caller, protocol and id of a request. `protocol` is v1, jupyter, e2b or embedded."""

    caller: Caller
    protocol: str
    request_id: str


OPERATOR = Caller(tenant=DEFAULT_TENANT, key="operator", is_operator=True)

# For records only: a task keeps the value that it was started with. Rights are always checked on an explicit Caller.
current_origin: ContextVar[RequestOrigin | None] = ContextVar("current_origin", default=None)
