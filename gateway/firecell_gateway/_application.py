import msgspec


class Health(msgspec.Struct):
    """`status` is ok, or with 503 disk-full or store-behind. `pool` counts the sandboxes that are ready."""

    status: str
    backend: str
    pool: int
