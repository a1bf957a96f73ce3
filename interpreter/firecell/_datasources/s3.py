"""An S3 prefix as an origin. The client has the credentials that the operator named, and looks for no others."""

import contextlib
import logging
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import CredentialResolver
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from firecell._config.data import S3Prefix
from firecell._datasources.origin import FOLDER, Entry, OriginError

_CHUNK_BYTES = 2**20
_CONNECT_S, _SILENCE_S, _ATTEMPTS = 5, 30, 2
# A busy server gets more attempts than one that is down, over about 20 s.
_BUSY_STATUSES, _BUSY_ATTEMPTS = (429, 500, 503), 9
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 10
# For each setting: its key in a file, its variable, its default and its conversion.
_NO_AWS_FILES = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
}

_log = logging.getLogger("firecell")


class S3Origin:
    def __init__(self, location: S3Prefix) -> None:
        self._bucket = location.bucket
        # Without the slash, `sales` would also give away `sales-private`.
        self._prefix = location.prefix and location.prefix.removesuffix("/") + "/"
        with translating_errors("list it"):
            self._client = client_for(location)

    def entries(self) -> Iterator[tuple[str, Entry]]:
        with translating_errors("list it"):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix)
            for item in (item for page in pages for item in page.get("Contents", [])):
                key: str = item["Key"]
                if key.startswith(self._prefix) and (path := key.removeprefix(self._prefix)):
                    # Consoles mark a folder with an empty object whose key ends in a slash.
                    yield (path, FOLDER) if path.endswith("/") else (path, _file_entry(item["Size"], item["ETag"]))

    def copy(self, path: str, target: BinaryIO, check_size: Callable[[int], None]) -> Entry | None:
        with translating_errors(f"give {path!r}"):
            try:
                reply = self._client.get_object(Bucket=self._bucket, Key=self._prefix + path)
            # The second is for an archived object. No listing tells them all: a restored one keeps its storage class.
            except (self._client.exceptions.NoSuchKey, self._client.exceptions.InvalidObjectState):
                return None
            with contextlib.closing(reply["Body"]) as body:
                for chunk in body.iter_chunks(_CHUNK_BYTES):
                    check_size(target.tell() + len(chunk))
                    target.write(chunk)
            target.flush()
            os.fchmod(target.fileno(), 0o444)
            if modified := reply.get("LastModified"):
                os.utime(target.fileno(), (modified.timestamp(), modified.timestamp()))
            return _file_entry(target.tell(), reply["ETag"])

    def close(self) -> None:
        self._client.close()


def _file_entry(size: int, etag: str) -> Entry:
    """Describe an object. Some servers quote an ETag in a header but not in a listing, so quotes are stripped."""
    return Entry("file", size, etag.strip('"'))


def client_for(location: S3Prefix) -> Any:
    values = {name: os.environ.get(name, "").strip() for name in location.variables()}
    if missing := [name for name, value in values.items() if not (value and value.isascii() and value.isprintable())]:
        raise OriginError(f"the variable {missing[0]} is not set to a credential")
    session = botocore.session.Session(session_vars=_NO_AWS_FILES)
    # The usual chain ends at the instance's metadata service, whose role may read far more than the operator meant.
    session.register_component("credential_provider", CredentialResolver([]))
    config = Config(
        signature_version="s3v4" if values else UNSIGNED,
        # `auto`, which a variable could choose, asks that service too.
        defaults_mode="legacy",
        ignore_configured_endpoint_urls=True,
        s3={"addressing_style": "path" if location.endpoint else "auto"},
        connect_timeout=_CONNECT_S,
        read_timeout=_SILENCE_S,
        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
        # By default they go in `aws-chunked` trailers, which many compatible servers refuse.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = session.create_client(
        "s3",
        region_name=location.region,
        endpoint_url=location.endpoint,
        aws_access_key_id=values.get(location.access_key_env or ""),
        aws_secret_access_key=values.get(location.secret_key_env or ""),
        aws_session_token=values.get(location.session_token_env or ""),
        config=config,
    )
    client.meta.events.register_first("needs-retry.s3", _wait_if_busy)
    return client


def _wait_if_busy(response: tuple[Any, Any] | None, attempts: int, **_: object) -> float | None:
    """Return the seconds before the next attempt, or None to leave the matter to botocore."""
    if response and response[0].status_code in _BUSY_STATUSES and attempts < _BUSY_ATTEMPTS:
        return random.uniform(0, min(_FIRST_WAIT_S * 2 ** (attempts - 1), _LONGEST_WAIT_S))
    return None


@contextlib.contextmanager
def translating_errors(doing: str) -> Iterator[None]:
    """Turn botocore's errors into an OriginError that names no address."""
    try:
        yield
    except ClientError as error:
        raise OriginError(f"S3 would not {doing}: {error.response.get('Error', {}).get('Code')!r:.100}") from None
    # The last two come of a server that is not S3, and of an endpoint that is no URL.
    except (BotoCoreError, HTTPError, ResponseParserError, KeyError, ValueError) as error:
        _log.warning("S3 did not %s: %.500r", doing, str(error))
        raise OriginError(f"S3 did not {doing}: {type(error).__name__}") from None
