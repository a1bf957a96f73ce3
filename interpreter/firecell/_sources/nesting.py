"""JSON that parses can still be too deep for the code that walks it or writes it again."""


def check_nesting(value: object, max_levels: int) -> None:
    level = [value]
    for _ in range(max_levels + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"it is nested over {max_levels} levels deep")
