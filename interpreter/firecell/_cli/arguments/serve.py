import argparse
import os
from pathlib import Path

from firecell._cli.arguments import INTERRUPTED, add_data_dir, count, finish_help, port


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=port, default=8888, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--backend", default=os.environ.get("FIRECELL_BACKEND") or "auto", help="default: %(default)s")
    add_data_dir(parser)
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="default: FIRECELL_CONFIG")
    parser.add_argument("--pool", type=count, default=2, metavar="N", help="sandboxes kept ready (default: 2)")
    parser.add_argument(
        "--cull-idle",
        type=count,
        default=3600,
        metavar="SECONDS",
        help="end Jupyter's kernels that are idle, with no client, for this long (default: 3600; 0: never)",
    )
    parser.add_argument(
        "--on-stop",
        choices=["destroy", "pause", "leave"],
        help="what a stop does with running sandboxes (default: leave, or pause if they could not outlive it)",
    )
    parser.add_argument(
        "--snapshot-quota",
        type=count,
        metavar="MIB",
        help="disk for checkpoints and paused sandboxes (default: half of the room for them)",
    )
    parser.add_argument(
        "--allow-private",
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="a loopback or private address that a sandbox's policy may name",
    )
    parser.add_argument(
        "--cluster", metavar="ADDRESS", help="run sandboxes on the Ray cluster at HOST:PORT, or at auto"
    )
    parser.add_argument("--trust-output", action="store_true", help="let output run script in Jupyter's page")
    tls = parser.add_mutually_exclusive_group()
    tls.add_argument("--tls-certificate", type=Path, metavar="FILE", help="serve HTTPS with this chain, in PEM")
    tls.add_argument("--no-tls", action="store_true", help="serve plain HTTP, whatever the configuration says")
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="default: the key is in the certificate's file")
    parser.add_argument("--log-format", choices=["text", "json"], help="default: text")
    parser.add_argument(
        "--log-level", choices=["debug", "info", "warning", "error"], help="default: info; debug can quote users' data"
    )
    finish_help(
        parser,
        "firecell serve",
        "firecell serve --port 9000 --pool 8 --config firecell.toml",
        json=None,
        notes="The token is FIRECELL_TOKEN. If that is not set, one is generated and printed, and lasts while any "
        "sandbox does.",
        exits={0: "stopped by a signal", INTERRUPTED: "interrupted before it was serving"},
    )
