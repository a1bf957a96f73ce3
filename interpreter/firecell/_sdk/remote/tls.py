"""The certificate authorities that a client trusts for a gateway."""

import os
import ssl

import httpx

from firecell._errors import InvalidRequest
from firecell._sdk.local import LocalPath


def chosen_ca_file(given: LocalPath | None) -> str | None:
    named = given or os.environ.get("FIRECELL_CA_FILE")
    return os.path.abspath(named) if named else None


def client_context(ca_file: str | None) -> ssl.SSLContext:
    """Make the TLS context. A CA file's authorities take the place of the public ones."""
    if ca_file is None:
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise InvalidRequest(f"the CA file {ca_file} holds no certificate in PEM") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read the CA file {ca_file}: {error.strerror}") from None
