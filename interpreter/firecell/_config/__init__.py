"""The operator's TOML file: its structure, and the reading of it."""

import contextlib
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from firecell._config.audit import AuditConfig, MaskingConfig, TracingConfig
from firecell._config.capacity import CapacityConfig, QuotasConfig, SnapshotsConfig
from firecell._config.data import DataSource
from firecell._config.gateway import ClusterConfig, E2bConfig, LogConfig, TlsConfig
from firecell._config.hooks import HooksConfig
from firecell._config.limits import LimitsConfig
from firecell._config.network import NetworkConfig, PortsConfig
from firecell._config.section import Section
from firecell._config.upstreams import Upstream
from firecell._errors import InvalidRequest

# Each file of settings that this process has read, and the paths that it names. No sandbox is shown them.
OPERATORS_PATHS: set[Path] = set()
_FILES_READ: set[Path] = set()

_MAX_BYTES = 2**20


class Config(Section, kw_only=True, frozen=True):
    limits: LimitsConfig = LimitsConfig()
    capacity: CapacityConfig = CapacityConfig()
    network: NetworkConfig = NetworkConfig()
    ports: PortsConfig = PortsConfig()
    upstreams: tuple[Upstream, ...] = ()
    data: tuple[DataSource, ...] = ()
    quotas: QuotasConfig = QuotasConfig()
    snapshots: SnapshotsConfig = SnapshotsConfig()
    audit: AuditConfig = AuditConfig()
    hooks: HooksConfig = HooksConfig()
    masking: MaskingConfig = MaskingConfig()
    tracing: TracingConfig = TracingConfig()
    e2b: E2bConfig = E2bConfig()
    tls: TlsConfig | None = None
    log: LogConfig = LogConfig()
    cluster: ClusterConfig = ClusterConfig()

    def __post_init__(self) -> None:
        if len({upstream.name for upstream in self.upstreams}) < len(self.upstreams):
            raise ValueError("two of the `upstreams` have one `name`")
        if len({source.name for source in self.data}) < len(self.data):
            raise ValueError("two of the `data` sources have one `name`")
        if self.e2b.root and (reason := self.limits.why_no_root()):
            raise ValueError(f"`e2b.root` is set, but {reason}")

    def secret_values(self) -> list[str]:
        """Return the credentials, for masking."""
        values = [value for upstream in self.upstreams for value in upstream.secret_values()]
        names = [name for source in self.data if source.s3 for name in source.s3.variables()] + self.cluster.variables()
        return values + [value for name in names if (value := os.environ.get(name, "").strip())]

    def secret_files(self) -> list[Path]:
        files = [upstream.credential_file for upstream in self.upstreams]
        return list(filter(None, [*_FILES_READ, *files, (self.tls.key or self.tls.certificate) if self.tls else None]))


def config_path(given: Path | None = None) -> Path | None:
    named = given or os.environ.get("FIRECELL_CONFIG")
    return Path(named).absolute() if named else None


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()

    def resolve_path(kind: type, value: object) -> Path:
        if not (kind is Path and isinstance(value, str) and value):
            raise TypeError("Expected a path")
        OPERATORS_PATHS.add(named := path.parent / os.path.expanduser(value))
        return named

    OPERATORS_PATHS.add(path)
    _FILES_READ.add(path)
    try:
        config = msgspec.convert(_tables_of(path), Config, dec_hook=resolve_path)
    except msgspec.ValidationError as error:
        # TOML has no null.
        raise InvalidRequest(f"{path}: {str(error).replace('`$.', '`').replace(' | null`', '`')}") from None
    # These are public, and may be the very ones that a sandbox's programs trust.
    OPERATORS_PATHS.difference_update(upstream.ca_file for upstream in config.upstreams)
    for hook in (*config.hooks.before, *config.hooks.after):
        OPERATORS_PATHS.update(file.absolute() for file in _files_of_command(hook.command or (), hook.cwd or Path()))
    return config


def _files_of_command(words: Sequence[str], folder: Path) -> list[Path]:
    """Return a hook's script and its other files, but not the interpreter or system program that runs them."""
    files = [folder / word for word in words[1:] if os.path.isfile(folder / word)]
    if words and not words[0].startswith(("/bin/", "/usr/bin/")):
        with contextlib.suppress(OSError, ValueError), (folder / words[0]).open("rb") as program:
            files += [folder / words[0]] if program.read(2) == b"#!" else []
    return files


def _tables_of(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise InvalidRequest(f"{path} is over {_MAX_BYTES:,} bytes")
    try:
        # With the newline, a mistake on the last line is given its number too.
        return tomllib.loads(content.decode("utf-8-sig") + "\n")
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not TOML in UTF-8: {error}") from None
