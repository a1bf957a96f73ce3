"""`firecell serve`: the one place where the library reaches up to the gateway."""

import argparse
import asyncio
import contextlib
import os

from msgspec.structs import replace

from firecell._audit.otlp import exporting_spans
from firecell._audit.services import masker_for
from firecell._cli.logs import start_logging
from firecell._config import Config, config_path, load_config
from firecell._config.gateway import TlsConfig
from firecell._errors import InvalidRequest
from firecell._models.network import check_each
from firecell._models.network_rules import parse_target
from firecell._util.data_dir import data_dir


def main(arguments: argparse.Namespace) -> int:
    from firecell_gateway._server import ServerSettings, serve

    token = os.environ.get("FIRECELL_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("FIRECELL_TOKEN must be printable ASCII, because it travels in a header")
    config = _with_flags(load_config(config_path(arguments.config)), arguments)
    start_logging(config.log, masker_for(config).text)
    folder = data_dir(arguments.data_dir)
    settings = ServerSettings(
        arguments.host,
        arguments.port,
        arguments.backend,
        folder,
        arguments.pool,
        token or None,
        arguments.cull_idle,
        arguments.on_stop,
        arguments.snapshot_quota,
        arguments.trust_output,
        _with_private(config, arguments.allow_private),
    )
    if arguments.cluster is not None:
        from firecell_gateway._cluster.connect import join

        join(settings, arguments.cluster)
        return 0
    with contextlib.ExitStack() as exporting:
        exporting.enter_context(exporting_spans(config.tracing))
        asyncio.run(serve(settings, before_exit=exporting.close))
    return 0


def _with_private(config: Config, targets: list[str]) -> Config:
    try:
        check_each("--allow-private", targets, parse_target)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return replace(config, network=replace(config.network, allow_private=(*config.network.allow_private, *targets)))


def _with_flags(config: Config, arguments: argparse.Namespace) -> Config:
    if arguments.tls_key and not arguments.tls_certificate:
        raise InvalidRequest("--tls-key needs --tls-certificate")
    tls = None if arguments.no_tls else config.tls
    if arguments.tls_certificate:
        tls = TlsConfig(certificate=arguments.tls_certificate, key=arguments.tls_key)
    log_format, level = arguments.log_format or config.log.format, arguments.log_level or config.log.level
    return replace(config, tls=tls, log=replace(config.log, format=log_format, level=level))
