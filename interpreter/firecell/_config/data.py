"""`[[data]]`: the folders and S3 prefixes that sandboxes may ask for."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from firecell._config.section import Section
from firecell._models.names import SourceName

VariableName = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class S3Prefix(Section, kw_only=True, frozen=True):
    bucket: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,255}$")]
    prefix: Annotated[str, Meta(max_length=1023)] = ""
    endpoint: Annotated[str, Meta(pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$")] | None = None
    region: Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]{1,63}$")] = "us-east-1"
    access_key_env: VariableName | None = None
    secret_key_env: VariableName | None = None
    session_token_env: VariableName | None = None

    def __post_init__(self) -> None:
        if bool(self.access_key_env) != bool(self.secret_key_env):
            raise ValueError("give both `access_key_env` and `secret_key_env`, or neither for a public bucket")
        if self.session_token_env and not self.access_key_env:
            raise ValueError("`session_token_env` needs `access_key_env` and `secret_key_env`")

    def variables(self) -> list[str]:
        return list(filter(None, (self.access_key_env, self.secret_key_env, self.session_token_env)))


class DataSource(Section, kw_only=True, frozen=True):
    name: SourceName
    path: Path | None = None
    s3: S3Prefix | None = None
    tenants: list[str] | None = None
    refresh_s: Annotated[float, Meta(ge=0)] | None = None
    max_mb: Annotated[int, Meta(ge=1)] = 10_240
    max_files: Annotated[int, Meta(ge=1)] = 100_000

    def __post_init__(self) -> None:
        if (self.path is None) == (self.s3 is None):
            raise ValueError("give either `path` or `s3`")
        if self.path and "\0" in str(self.path):
            raise ValueError("`path` holds a NUL")

    def serves(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants
