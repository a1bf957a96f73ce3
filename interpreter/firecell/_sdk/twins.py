"""Derive a class's blocking methods from those of its async twin, so that each is written once.

A method of the async class that is marked `on_loop` runs on the background loop, and its caller awaits it. `blocking`
makes the method that runs the same body and blocks. Both classes have one base, which holds their state. So a body
may use only what that base has: called from the loop, a blocking method would wait for ever.
"""

import functools
import inspect
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast, get_args, overload

from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import BackgroundLoop, background_loop

if TYPE_CHECKING:
    from firecell._sdk.remote import GatewayClient

Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any] | AsyncIterator[Any]])
Params = ParamSpec("Params")
Value = TypeVar("Value")


class SandboxPart:
    """The base of twins that work on one sandbox."""

    def __init__(self, loop: BackgroundLoop, driver: SandboxDriver) -> None:
        self._loop = loop
        self._driver = driver


class GatewayPart:
    """The base of twins that work on a whole gateway."""

    def __init__(self, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None) -> None:
        self._address = (url, token, ca_file)

    @property
    def _loop(self) -> BackgroundLoop:
        return background_loop()

    async def _gateway(self) -> "GatewayClient":
        from firecell._sdk.remote import GatewayClient

        return await GatewayClient.open(*self._address)


def on_loop(body: Method) -> Method:
    """Run a coroutine method, or one that returns an async iterator, on the background loop.

    An iterator's method is called only once iteration begins.
    """

    async def call(self: SandboxPart, /, *args: Any, **kwargs: Any) -> Any:
        return await self._loop.wait_async(cast(Any, body(self, *args, **kwargs)))

    async def iterate(self: SandboxPart, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        items = body(self, *args, **kwargs)
        while (batch := await self._loop.wait_async(_next_batch(items))) is not None:
            for item in batch:
                yield item

    return cast(Method, functools.wraps(body)(call if inspect.iscoroutinefunction(body) else iterate))


@overload
def blocking(
    method: Callable[Concatenate[Any, Params], Coroutine[Any, Any, Value]],
) -> Callable[Concatenate[Any, Params], Value]: ...


@overload
def blocking(
    method: Callable[Concatenate[Any, Params], AsyncIterator[Value]],
) -> Callable[Concatenate[Any, Params], Iterator[Value]]: ...


@overload
def blocking(
    method: Callable[Concatenate[Any, Params], object], *, returns: type[Value]
) -> Callable[Concatenate[Any, Params], Value]: ...


def blocking(method: Any, *, returns: type[Any] | None = None) -> Any:
    """Make the blocking twin of a method. If that returns an async object, `returns` is the object's twin class."""
    body = _renamed_copy(getattr(method, "__wrapped__", method))
    is_coroutine = inspect.iscoroutinefunction(body)

    def call(self: SandboxPart, /, *args: Any, **kwargs: Any) -> Any:
        value = body(self, *args, **kwargs)
        if is_coroutine:
            value = self._loop.wait(value)
        if returns:
            value.__class__ = returns
        return value

    def iterate(self: SandboxPart, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        items = body(self, *args, **kwargs)
        # If the caller stops early, the background loop closes the iterator when it is collected.
        while (batch := self._loop.wait(_next_batch(items))) is not None:
            yield from batch

    is_iterator = inspect.isasyncgenfunction(method)
    if is_iterator:
        body.__annotations__["return"] = types.GenericAlias(Iterator, get_args(body.__annotations__["return"]))
    elif returns:
        body.__annotations__["return"] = returns
    twin = functools.wraps(body)(iterate if is_iterator else call)
    # Since Python 3.14, `wraps` copies only the function that computes annotations.
    twin.__annotations__ = body.__annotations__
    # `unittest.mock` and others would follow `__wrapped__` to the async body, and take the method for a coroutine.
    vars(twin)["__signature__"] = inspect.signature(vars(twin).pop("__wrapped__"))
    return twin


def returning_own_class(
    method: Callable[Concatenate[Any, Params], list[Any]],
) -> Callable[Concatenate[Value, Params], list[Value]]:
    """Tell type checkers that a blocking method returns `list[Self]`, which they bound to the async class."""
    return method


def in_batches(batches: AsyncIterator[list[Value]]) -> AsyncIterator[Value]:
    """Let an `on_loop` iterator yield lists, whose items its caller gets one by one without a thread switch each."""
    return cast(AsyncIterator[Value], batches)


async def _next_batch(items: Any) -> list[Any] | None:
    item = await anext(items, None)
    return item if item is None or isinstance(item, list) else [item]


def _renamed_copy(body: types.FunctionType) -> types.FunctionType:
    """Copy a function for the blocking class, so that help and errors about its arguments name that class."""
    copy = types.FunctionType(body.__code__, body.__globals__, body.__name__, body.__defaults__, body.__closure__)
    copy.__kwdefaults__, copy.__annotations__ = body.__kwdefaults__, dict(body.__annotations__)
    copy.__qualname__ = body.__qualname__.removeprefix("Async")
    return copy
