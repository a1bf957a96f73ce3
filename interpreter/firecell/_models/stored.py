"""The stored state of sandboxes, contexts and checkpoints. The names of the fields are part of the stored formats."""

import datetime

from msgspec import Struct, field

from firecell._models.callers import DEFAULT_TENANT
from firecell._models.checkpoints import Checkpoint
from firecell._models.machines import MachineSpec
from firecell._models.network import Network
from firecell._models.sandboxes import OnExpiry


class StoredContext(Struct, kw_only=True):
    """A context other than the default one. `has_state` says that its kernel has run a cell."""

    id: str
    language: str
    cwd: str
    is_up: bool = False
    has_state: bool = False
    deaths: int = 0
    deaths_told: int = 0


# The cells that a rollback took back, as ranges of their places in the history.
UndoneRanges = list[tuple[int, int]]

# In `lost`, for all of a sandbox's variables.
EVERY_VARIABLE = "*"

LONGEST_WAIT_FOR_ROOM = datetime.timedelta(days=1)


class Freeze(Struct, kw_only=True):
    """How a paused sandbox holds its frozen machine."""

    since: datetime.datetime
    # Its snapshot lacks nothing, or the tenant has accepted the loss.
    may_release: bool
    # When the machine is killed, by the gateway or else by the shim.
    until: datetime.datetime | None = None
    # The processes that were stopped already, and stay so after the resume.
    stopped_pids: list[int] = []


class StoredSandbox(Struct, kw_only=True):
    id: str
    kernel_id: str
    shape: MachineSpec
    created_at: datetime.datetime
    env: dict[str, str] = {}
    metadata: dict[str, str] = {}
    ttl_s: float | None = None
    # A default ttl counts from the tenant's last request. To store fewer, `expires_at` is then a little late.
    has_default_ttl: bool = False
    expires_at: datetime.datetime | None = None
    # When the operator's `lifetime` is over, if it runs on.
    life_ends_at: datetime.datetime | None = None
    # A Jupyter kernel's idle limit, and a time that is no earlier than its last activity.
    idle_limit_s: float | None = None
    active_until: datetime.datetime | None = None
    pause_after_s: float | None = None
    on_expiry: OnExpiry = "destroy"
    auto_resume: bool = True
    # How many of its kernels have died, and of how many deaths a client has heard.
    deaths: int = 0
    deaths_told: int = 0
    is_kernel_dead: bool = False
    # Made through the Jupyter API, which therefore ends and culls it.
    is_jupyters: bool = False
    undone: UndoneRanges = []
    # What its latest snapshot lacks: the variables' names, and a phrase for each thing.
    lost: list[str] = []
    losses: list[str] = []
    # What was lost and no cell has reported yet, and how many phrases have left the front of that list.
    unreported_losses: list[str] = []
    losses_told: int = 0
    # What was lost and no Jupyter client has been shown yet.
    unshown_losses: list[str] = []
    # The checkpoint that its machine is being returned to. A gateway that finds this set must finish that.
    rolling_back_to: str | None = None
    pause_problem: str | None = None
    # It has expired and its processes have been ended, but its files could not yet be saved.
    is_awaiting_room: bool = False
    # Set while it is paused.
    snapshot_id: str | None = None
    freeze: Freeze | None = None
    tenant: str = DEFAULT_TENANT
    network: Network = field(default_factory=Network)
    # How long it, and those that it was forked from, had run or been frozen by `woke_at`, or else by its start.
    ran_s: float = 0
    woke_at: datetime.datetime | None = None
    # The limits that its machine does not enforce. A gateway that takes it over cannot harden them.
    soft_limits: list[str] | None = None
    contexts: list[StoredContext] = []
    # What its servers are told in place of a port's own host name. `${PORT}` stands for the port.
    host_mask: str | None = None

    @property
    def needs_its_machine(self) -> bool:
        """Whether it is frozen, and would lose something if it resumed from its snapshot."""
        return self.freeze is not None and not self.freeze.may_release

    def culled_at(self) -> datetime.datetime | None:
        """Return when it ends as an idle Jupyter kernel, unless it is used before then."""
        if self.idle_limit_s and self.active_until:
            return self.active_until + datetime.timedelta(seconds=self.idle_limit_s)
        return None

    def held_until(self) -> datetime.datetime | None:
        """Return when its machine must end, if it is to be paused at its expiry and cannot be."""
        if self.on_expiry == "destroy" or not self.expires_at:
            return None
        return min(filter(None, (self.expires_at + LONGEST_WAIT_FOR_ROOM, self.life_ends_at)))

    def ran_by_now_s(self) -> float:
        if self.snapshot_id and not self.freeze:
            return self.ran_s
        return self.ran_s + (datetime.datetime.now(datetime.UTC) - (self.woke_at or self.created_at)).total_seconds()


class StoredCheckpoint(Struct, kw_only=True):
    """A checkpoint, with what is needed to start a sandbox from it. Its snapshot has the same id as `info`."""

    info: Checkpoint
    shape: MachineSpec
    env: dict[str, str]
    cells_ended: int
    undone: UndoneRanges
    used_at: datetime.datetime
    # When a gateway first saw that its sandbox had ended.
    orphaned_at: datetime.datetime | None = None
    # What its sandbox has been allowed ever since it was taken.
    network: Network = field(default_factory=Network)
    # As it was asked for. Where it is missing, a checkpoint could lack variables only if that was accepted.
    accept_loss: bool | None = None
    # Its sandbox's, at the time. Copies report them too.
    unreported_losses: list[str] = []
