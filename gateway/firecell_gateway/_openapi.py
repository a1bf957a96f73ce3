"""The OpenAPI document, made from the routes and the models that validate their requests."""

import re
from importlib.metadata import version
from typing import Any

import msgspec

from firecell._models.problems import Problem
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import NDJSON, PLAIN_TEXT, Route

_PARAMETERS = {
    "id": "The sandbox's id.",
    "path": "Relative to /home/user, or absolute with its first slash as %2F. It may hold slashes.",
    "execution": "The execution's id.",
    "command": "The command's id.",
    "context": "The context's id.",
    "approval": "The approval's id.",
    "node": "The node's id.",
    "port": "A port of the sandbox's loopback.",
    "checkpoint": "The checkpoint's id.",
    "handle": "The `handle` of a table that a cell displayed.",
    "key": "The `id` of a key or a token, which is no secret.",
}

_WHO = {
    Audience.ANYONE: "It needs no token.",
    Audience.SANDBOX_TOKEN: "For the operator, a tenant's key or a sandbox's token.",
    Audience.TENANT: "For the operator or a tenant's key.",
    Audience.OPERATOR: "For the operator only.",
}


def openapi_document(routes: list[Route]) -> dict[str, Any]:
    named = (model for route in routes for model in (route.request, route.reply, route.events, route.accepted))
    models = [Problem, *dict.fromkeys(model for model in named if model not in (None, bytes))]
    references, components = msgspec.json.schema_components(models, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(models, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "firecell", "version": version("firecell")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schemas: dict[Any, Any]) -> dict[str, Any]:
    def content(model: Any) -> dict[str, Any]:
        return (
            {name: {} for name in route.media} if model is bytes else {"application/json": {"schema": schemas[model]}}
        )

    success: dict[str, Any] = {"description": "Done."}
    if route.reply:
        success["content"] = content(route.reply)
    if route.offers_text:
        success["content"][PLAIN_TEXT] = {"schema": {"type": "string", "description": "The outcome, for a model."}}
    if route.events:
        success.setdefault("content", {})[NDJSON] = {"schema": schemas[route.events]}
    failure = {"description": "A problem.", "content": {"application/problem+json": {"schema": schemas[Problem]}}}
    operation: dict[str, Any] = {
        "operationId": route.action.__name__,
        "summary": route.summary,
        "description": _WHO[route.audience],
        "security": [] if route.audience is Audience.ANYONE else [{"token": []}],
        "parameters": _parameters(route),
        "responses": {str(route.status): success, "default": failure},
    }
    if route.request:
        operation["requestBody"] = {"content": content(route.request)}
    if route.accepted:
        operation["responses"]["202"] = {"description": "Not waited for.", "content": content(route.accepted)}
    return operation


def _parameters(route: Route) -> list[dict[str, Any]]:
    text = {"type": "string"}
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "description": _PARAMETERS[name], "schema": text}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    if route.query:
        fields = msgspec.json.schema(route.query)["$defs"][route.query.__name__]["properties"]
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    headers = route.headers.items()
    return parameters + [{"name": name, "in": "header", "description": what, "schema": text} for name, what in headers]
