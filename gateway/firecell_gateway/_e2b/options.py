"""What E2B's requests share: their base model, their paging, and the refusal of options that are not enforced."""

import datetime
from collections.abc import Callable, Iterable
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from firecell._cluster.forwarding import PageMeta, current_forwarded
from firecell._errors import InvalidRequest
from firecell_gateway._web.handler import Call

Item = TypeVar("Item")


class E2bModel(Struct, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


def refuse_if(is_asked: object, option: str, remedy: str) -> None:
    if is_asked:
        raise InvalidRequest(f"firecell does not support {option}: {remedy}")


class PagedQuery(E2bModel):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    next_token: str = ""
    order: Literal["asc", "desc"] = "desc"


def page_of(call: Call, items: Iterable[Item], sort_key: Callable[[Item], tuple[datetime.datetime, str]]) -> list[Item]:
    """Return the page that the query asks for. Items come and go, so its token is the last one's sort key."""
    query: PagedQuery = call.query
    is_descending, after = query.order == "desc", query.next_token
    by_token = {"{:%Y%m%d%H%M%S%f}{}".format(*sort_key(item)): item for item in items}
    tokens = sorted(by_token, reverse=is_descending)
    left = [token for token in tokens if not after or (token < after if is_descending else token > after)]
    if len(left) > query.limit:
        call.response.set_header("X-Next-Token", left[query.limit - 1])
    if forwarded := current_forwarded.get():
        # A cluster's gateway makes one page of every node's.
        forwarded.reply_meta.page = PageMeta(left[: query.limit], query.limit, is_descending)
    return [by_token[token] for token in left[: query.limit]]
