"""Run untrusted notebook cells in sandboxes, and get tables, charts and files back as data.

The names in `__all__` are the public interface. Every module is private.
"""

from firecell._errors import (
    ApprovalNotFound,
    BackendUnavailable,
    CapacityExceeded,
    CheckpointNotFound,
    DataUnavailable,
    DiskFull,
    ExecutionNotFound,
    FileExists,
    FileNotFound,
    FirecellError,
    Forbidden,
    GatewayUnreachable,
    IdempotencyKeyReused,
    InvalidRequest,
    KeyNotFound,
    NetworkNotPermitted,
    QuotaExceeded,
    RequestTooLarge,
    SandboxFailed,
    SandboxNotFound,
    SnapshotUnusable,
    TableNotFound,
    Unauthorized,
    VariablesNotCarried,
)
from firecell._models.audit import Actor, Approval, ApprovalInfo, AuditEntry, Decision
from firecell._models.charts import Axes, Axis, Box, Chart, Guide, Series
from firecell._models.executions import (
    CellError,
    ClearEvent,
    EndEvent,
    Event,
    Execution,
    ExecutionInfo,
    FileChange,
    Process,
    Result,
    ResultEvent,
    TextEvent,
    Usage,
)
from firecell._models.files import FileInfo
from firecell._models.keys import Key, NewKey
from firecell._models.network import Contact, Network
from firecell._models.sandboxes import Abilities, Limits, SandboxInfo
from firecell._models.state import Checkpoint
from firecell._models.tables import Column, Table
from firecell._models.variables import Variable
from firecell._sdk.asynchronous import AsyncSandbox
from firecell._sdk.keys import AsyncKeys, Keys
from firecell._sdk.oversight import Approvals, AsyncApprovals, AsyncAudit, Audit
from firecell._sdk.synchronous import Sandbox

__all__ = [
    "Abilities",
    "Actor",
    "Approval",
    "ApprovalInfo",
    "ApprovalNotFound",
    "Approvals",
    "AsyncApprovals",
    "AsyncAudit",
    "AsyncKeys",
    "AsyncSandbox",
    "Audit",
    "AuditEntry",
    "Axes",
    "Axis",
    "BackendUnavailable",
    "Box",
    "CapacityExceeded",
    "CellError",
    "Chart",
    "Checkpoint",
    "CheckpointNotFound",
    "ClearEvent",
    "Column",
    "Contact",
    "DataUnavailable",
    "Decision",
    "DiskFull",
    "EndEvent",
    "Event",
    "Execution",
    "ExecutionInfo",
    "ExecutionNotFound",
    "FileChange",
    "FileExists",
    "FileInfo",
    "FileNotFound",
    "FirecellError",
    "Forbidden",
    "GatewayUnreachable",
    "Guide",
    "IdempotencyKeyReused",
    "InvalidRequest",
    "Key",
    "KeyNotFound",
    "Keys",
    "Limits",
    "Network",
    "NetworkNotPermitted",
    "NewKey",
    "Process",
    "QuotaExceeded",
    "RequestTooLarge",
    "Result",
    "ResultEvent",
    "Sandbox",
    "SandboxFailed",
    "SandboxInfo",
    "SandboxNotFound",
    "Series",
    "SnapshotUnusable",
    "Table",
    "TableNotFound",
    "TextEvent",
    "Unauthorized",
    "Usage",
    "Variable",
    "VariablesNotCarried",
]
