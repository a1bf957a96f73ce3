"""What the sandboxes of one gateway or one embedding program share."""

from typing import NamedTuple

from firecell._accounting.capacity import Capacity
from firecell._audit.services import AuditServices
from firecell._config import Config
from firecell._datasources.sources import DataSources
from firecell._egress.proxy import SharedEgress
from firecell._execution.history import Histories
from firecell._snapshots.checkpoints import CheckpointRegistry
from firecell._snapshots.journal import Journal
from firecell._snapshots.snapshots import Snapshots


class Services(NamedTuple):
    histories: Histories
    snapshots: Snapshots
    checkpoints: CheckpointRegistry
    journal: Journal
    config: Config
    egress: SharedEgress
    capacity: Capacity
    data: DataSources
    audit: AuditServices
