"""One listing from those of all nodes."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from firecell._cluster.forwarding import PageMeta


class _Item(msgspec.Struct):
    id: str = ""
    created_at: str = ""


class _Collected(NamedTuple):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def merge_lists(bodies: Iterable[bytes]) -> bytes:
    """Merge JSON lists, oldest first. What several nodes know, such as a key, is listed once."""
    items: dict[tuple[str, str | bytes], msgspec.Raw] = {}
    for raw in (raw for body in bodies for raw in msgspec.json.decode(body, type=list[msgspec.Raw])):
        item = msgspec.json.decode(raw, type=_Item) if bytes(raw).startswith(b"{") else _Item()
        # Without the zone, a whole second sorts before its fractions.
        items.setdefault((item.created_at.removesuffix("Z"), item.id or bytes(raw)), raw)
    return msgspec.json.encode([items[key] for key in sorted(items, key=lambda key: key[0])])


def merge_pages(pages: list[tuple[PageMeta, bytes, bool]]) -> tuple[bytes, str | None]:
    """Merge pages into one, and return it with the next page's token.

    Each comes with its body, and with whether its node has more.
    """
    by_place = {
        place: raw
        for page, body, _ in pages
        for place, raw in zip(page.places, msgspec.json.decode(body, type=list[msgspec.Raw]), strict=True)
    }
    first = pages[0][0]
    places = sorted(by_place, reverse=first.is_descending)[: first.limit]
    has_more = len(by_place) > first.limit or any(has_more for *_, has_more in pages)
    return msgspec.json.encode([by_place[place] for place in places]), places[-1] if has_more else None


def merge_kernelspecs(bodies: Iterable[bytes]) -> bytes:
    first, *others = (msgspec.json.decode(body, type=dict[str, Any]) for body in bodies)
    for other in others:
        first["kernelspecs"] |= other["kernelspecs"]
    return msgspec.json.encode(first)


def merge_metrics(by_node: Mapping[str, bytes]) -> bytes:
    """Merge Prometheus metrics, and give each sample the label `node`."""
    families: dict[str, Metric] = {}
    for node, text in by_node.items():
        for family in text_string_to_metric_families(text.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [one._replace(labels={**one.labels, "node": node}) for one in family.samples]
    return generate_latest(_Collected(families.values()))
