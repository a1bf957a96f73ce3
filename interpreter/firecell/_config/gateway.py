"""`[tls]`, `[log]`, `[e2b]` and `[cluster]`: the tables that only a gateway reads."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from firecell._config.data import S3Prefix, VariableName
from firecell._config.section import Section


class LogConfig(Section, kw_only=True, frozen=True):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"


class TlsConfig(Section, kw_only=True, frozen=True):
    """The gateway's certificate and key, as PEM files. Without `key`, the key is in the certificate's file."""

    certificate: Path
    key: Path | None = None


class E2bConfig(Section, kw_only=True, frozen=True):
    """What E2B's clients get.

    `templates` maps their names to images, `public_ports` lets ports open with no token, and `root` gives them root.
    """

    templates: dict[str, str] = field(default_factory=dict)
    public_ports: bool = False
    root: bool = False


class ClusterConfig(Section, kw_only=True, frozen=True):
    """What the nodes of `firecell serve --cluster` share."""

    database: Annotated[str, Meta(pattern=r"^postgres(ql)?://")] | None = None
    password_env: VariableName | None = None
    s3: S3Prefix | None = None
    lease: Annotated[float, Meta(ge=2, le=600)] = 10.0
    overcommit: Annotated[float, Meta(ge=1, le=1000)] = 4.0

    def __post_init__(self) -> None:
        if (self.database is None) != (self.s3 is None):
            raise ValueError("give both `database` and `s3`, or neither")

    def variables(self) -> list[str]:
        return [*filter(None, [self.password_env]), *(self.s3.variables() if self.s3 else ())]
