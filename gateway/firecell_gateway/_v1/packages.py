"""Python packages for one sandbox."""

from firecell._models.packages import Installation, InstallRequest
from firecell._sandbox.packages import install
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to


async def install_packages(call: Call) -> Installation:
    return await install(call.sandbox, call.request)


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route("POST", f"{SANDBOX}/packages", "Install with pip", install_packages, 200, InstallRequest, Installation),
)
