"""Load the gateway's certificate, or say what is wrong with it."""

import ssl
from typing import NoReturn

from firecell._config.gateway import TlsConfig
from firecell._errors import InvalidRequest


def server_context(tls: TlsConfig) -> ssl.SSLContext:
    key = tls.key or tls.certificate

    def refuse_to_prompt() -> NoReturn:
        raise InvalidRequest(f"`tls.key`: {key} has a password, and a gateway cannot ask for one")

    for name, path in (("certificate", tls.certificate), ("key", key)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise InvalidRequest(f"`tls.{name}`: cannot read {path}: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(tls.certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidRequest(f"`tls.key`: {key} is not the key of {tls.certificate}") from None
        cause = f" ({error.reason})" if error.reason else ""
        raise InvalidRequest(
            f"`tls`: {tls.certificate} must hold a certificate in PEM, and {key} its private key in PEM{cause}"
        ) from None
    return context
