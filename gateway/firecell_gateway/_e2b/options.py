"""What the models of E2B's requests share. An option that firecell does not enforce is refused."""

from msgspec import Struct

from firecell._errors import InvalidRequest


class E2bModel(Struct, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


def refuse_if(is_asked: object, option: str, remedy: str) -> None:
    if is_asked:
        raise InvalidRequest(f"firecell does not support {option}: {remedy}")


def check_user(name: str | None) -> None:
    refuse_if(
        name not in (None, "", "user"), f"the user {(name or '')[:100]!r}", "a sandbox has only `user`, and no root"
    )
