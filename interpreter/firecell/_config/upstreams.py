"""`[[upstreams]]`: the services that sandboxes may call with a credential that they never see."""

import base64
import functools
import os
import re
import ssl
import unicodedata
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, unquote, urlsplit

from msgspec import Meta

from firecell._config.section import Section
from firecell._models.network import EndpointName, check_each
from firecell._models.network_rules import Target, parse_target

# A shorter one would be masked wherever its letters happen to meet.
_MIN_CREDENTIAL_CHARS = 8
_MAX_CREDENTIAL_CHARS = 8192
_PORTS = {"http": 80, "https": 443}
_HOSTS_OWN_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "accept-encoding", "upgrade"}

_HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]+\Z")]
# TRACE would echo the credential.
_Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_AMBIGUOUS_SEGMENT = re.compile(r"[/\\%;?#\x00-\x1f\x7f]|\A[.\s]+\Z")


class Upstream(Section, kw_only=True, frozen=True, dict=True):
    name: EndpointName
    url: str
    methods: Annotated[tuple[_Method, ...], Meta(min_length=1)]
    paths: Annotated[tuple[str, ...], Meta(min_length=1)]
    credential_env: str | None = None
    credential_file: Path | None = None
    header: _HeaderName = "Authorization"
    prefix: Annotated[str, Meta(pattern=r"^([!-~][ -~]*)?\Z")] | None = None
    username: Annotated[str, Meta(pattern=r"^[^:]*\Z")] | None = None
    pass_headers: tuple[_HeaderName, ...] = ()
    ca_file: Path | None = None
    tenants: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_each("paths", self.paths, parse_pattern)
        for key, names in (("header", [self.header]), ("pass_headers", self.pass_headers)):
            if taken := _HOSTS_OWN_HEADERS.intersection(map(str.lower, names)):
                raise ValueError(f"`{key}` cannot have {min(taken)}, which firecell writes")
        if self.username is not None and self.prefix is not None:
            raise ValueError("`username` makes it Basic authentication, which takes no `prefix`")
        if self.ca_file:
            _check_certificates(self.ca_file)
        # Read now, so that a mistake stops the start and not a sandbox's call.
        _ = self.endpoint, self.credential

    @functools.cached_property
    def endpoint(self) -> tuple[str, Target, str]:
        """The scheme, the server, and the base path of `url`."""
        try:
            url = urlsplit(self.url)
            if url.scheme not in _PORTS or url.query or url.fragment or "@" in url.netloc:
                raise ValueError("it is http:// or https://, with no user, query or fragment")
            base = format_path(parse_path(url.path or "/")).removesuffix("/")
            return url.scheme, parse_target(url.netloc, _PORTS[url.scheme]), base
        except ValueError as error:
            raise ValueError(f"`url` is not valid: {error}") from None

    @functools.cached_property
    def credential(self) -> str:
        if self.credential_file and not self.credential_env:
            source = f"`credential_file` {self.credential_file}"
            try:
                with self.credential_file.open(encoding="latin-1") as file:
                    value = file.read(2 * _MAX_CREDENTIAL_CHARS).strip()
            except OSError as error:
                raise ValueError(f"{source} cannot be read: {error.strerror}") from None
        elif self.credential_env and not self.credential_file:
            source = "the variable that `credential_env` names"
            if not (value := os.environ.get(self.credential_env, "").strip()):
                raise ValueError(f"{source} is not set")
        else:
            raise ValueError("give one of `credential_env` and `credential_file`")
        if not re.fullmatch(f"[ -~]{{{_MIN_CREDENTIAL_CHARS},{_MAX_CREDENTIAL_CHARS}}}", value):
            size = f"{_MIN_CREDENTIAL_CHARS} to {_MAX_CREDENTIAL_CHARS:,}"
            raise ValueError(f"{source} must hold one line of {size} printable ASCII characters")
        return value

    @property
    def header_value(self) -> str:
        if self.username is not None:
            return f"Basic {self._basic_token}"
        usual = "Bearer " if self.header.lower() == "authorization" else ""
        return (usual if self.prefix is None else self.prefix) + self.credential

    def secret_values(self) -> list[str]:
        return [self.credential] if self.username is None else [self.credential, self._basic_token]

    @property
    def _basic_token(self) -> str:
        return base64.b64encode(f"{self.username}:{self.credential}".encode()).decode()


def _check_certificates(file: Path) -> None:
    try:
        ssl.create_default_context(cafile=file)
    except OSError as error:
        raise ValueError(f"`ca_file` {file} cannot be read as certificates: {error.strerror}") from None


def parse_path(path: str) -> list[str]:
    """Return a path's decoded segments. One that two servers could read differently raises ValueError, unrepaired."""
    if not path.startswith("/"):
        raise ValueError("a path starts with /")
    try:
        segments = [unquote(one, errors="strict") for one in path[1:].split("/")]
    except UnicodeDecodeError:
        raise ValueError("a path is UTF-8") from None
    # Some servers fold the likes of a full-width dot before they route.
    if "" in segments[:-1] or any(_AMBIGUOUS_SEGMENT.search(unicodedata.normalize("NFKC", one)) for one in segments):
        raise ValueError("a path has no //, . or .., and none of /\\%;?# or a control character in a segment")
    return segments


def format_path(segments: list[str]) -> str:
    return "".join("/" + quote(one, safe="!$&'()*+,=:@") for one in segments)


def parse_pattern(pattern: str) -> list[str]:
    segments = parse_path(pattern)
    if "**" in segments[:-1] or any("*" in one and one not in ("*", "**") for one in segments):
        raise ValueError("* stands for one whole segment, and ** for all that follow, at the end")
    return segments


def matches(pattern: list[str], segments: list[str]) -> bool:
    if pattern[-1] == "**":
        pattern = pattern[:-1]
        segments = segments[: len(pattern)]
    return len(pattern) == len(segments) and all(
        bool(segment) if wanted == "*" else wanted == segment for wanted, segment in zip(pattern, segments, strict=True)
    )
