"""The gateway's error document."""

import http

from msgspec import Struct

from firecell._errors import FirecellError

# How a client of any kind can get a copy that lacks nothing.
LOSS_REMEDY = "remove that from the original sandbox: `del` a variable, stop a thread or a process, restart a context"
# It follows the facts in the `detail` of `variables-not-carried`. The SDK puts its own advice there.
LOSS_ADVICE = f' To go on without that, send `"accept_loss": true`. Or first {LOSS_REMEDY}.'


class Problem(Struct, kw_only=True):
    """An RFC 9457 problem document. Programs should tell problems apart by `code`."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str


def problem_of(error: FirecellError) -> Problem:
    return Problem(title=http.HTTPStatus(error.status).phrase, status=error.status, detail=str(error), code=error.code)
