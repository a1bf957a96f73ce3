import argparse

from firecell._cli.arguments import (
    INTERRUPTED,
    add_backend,
    add_data,
    add_gateway,
    add_image,
    add_network,
    add_root,
    between,
    count,
    finish_help,
    port,
)


def declare(parser: argparse.ArgumentParser) -> None:
    add_gateway(parser, "FIRECELL_URL, or this machine")
    add_backend(parser)
    add_image(parser)
    add_root(parser)
    add = parser.add_argument
    add("--memory-mb", type=count, metavar="N", help="the memory of each sandbox (default: 2048)")
    add_data(parser)
    add_network(parser)
    add(
        "--max-chars",
        type=between(500, 1_000_000),
        default=8000,
        metavar="N",
        help="the budget for an answer's text (default: %(default)s)",
    )
    add(
        "--idle",
        type=between(1, 7 * 86_400),
        metavar="SECONDS",
        help="end a sandbox that is unused for this long (default: a day; with --http, an hour)",
    )
    add = parser.add_argument_group("streamable HTTP").add_argument
    add("--http", action="store_true", help="serve many clients at /mcp, not one on stdin and stdout")
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=port, help="0 picks a free one (default: 8890)")
    add("--hostname", action="append", metavar="NAME", help="a name by which clients reach it, besides loopback's")
    add("--max-sandboxes", type=between(1, 1000), metavar="N", help="sessions with a sandbox at once (default: 16)")
    finish_help(
        parser,
        "firecell mcp",
        "firecell mcp --allow pypi.org --allow '*.pythonhosted.org'",
        "firecell mcp --http --port 8890",
        json=None,
        notes="With FIRECELL_URL and FIRECELL_TOKEN set, the sandboxes run on that gateway.\n"
        "With --http, clients send FIRECELL_MCP_TOKEN. If that is not set, one is generated and printed.",
        exits={0: "the client left, or it was stopped by a signal", INTERRUPTED: "interrupted before it was serving"},
    )
