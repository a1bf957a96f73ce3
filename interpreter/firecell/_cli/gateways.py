"""The gateway that a command's --url names."""

import argparse
import os

from firecell._errors import InvalidRequest
from firecell._sdk.loop import background_loop
from firecell._sdk.remote import GatewayClient


def gateway_of(arguments: argparse.Namespace) -> GatewayClient:
    if not (arguments.url or os.environ.get("FIRECELL_URL")):
        raise InvalidRequest(
            "name a gateway with --url or FIRECELL_URL; a sandbox without one belongs to its program, and ends with it"
        )
    return background_loop().wait(GatewayClient.open(arguments.url, None, arguments.ca_file))
