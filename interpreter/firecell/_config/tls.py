"""`[tls]`: the gateway's certificate."""

from pathlib import Path

from firecell._config.section import Section


class TlsSection(Section, kw_only=True, frozen=True):
    """Both are PEM files. Without `key`, the key is in the certificate's file."""

    certificate: Path
    key: Path | None = None
