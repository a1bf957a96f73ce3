"""The operator's named images, as a manager offers them: each name's latest build, and a pool for each in use.

Sandboxes with root have pools of their own, for the default image too.
"""

import dataclasses
import re
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path

from firecell._errors import BackendUnavailable, InvalidRequest
from firecell._manager.pool import Pool
from firecell._models.machines import ImageBuild, MachineSpec
from firecell._models.names import DEFAULT_IMAGE, IMAGE_NAME
from firecell._sandbox.sandbox import LiveSandbox
from firecell._util import data_dir as _data_dir
from firecell._util.tasks import TaskScope


class NamedImages:
    def __init__(
        self,
        backend: str,
        data_dir: Path | None,
        pooled_specs: Collection[MachineSpec],
        pool_size: int,
        start_spare: Callable[[MachineSpec], Awaitable[LiveSandbox]],
    ) -> None:
        self._backend = backend
        self._data_dir = _data_dir.data_dir(data_dir)
        self._pooled_specs = pooled_specs
        self._pool_size = pool_size
        self._start_spare = start_spare
        self._pools: dict[MachineSpec, Pool] = {}
        self._closing = TaskScope("closing the pool of an image")

    def names(self) -> list[str]:
        """List the images that this backend can run, without the default."""
        found = []
        for name in filter(re.compile(IMAGE_NAME).match, (folder.name for folder in self._data_dir.glob("images/*"))):
            try:
                if name != DEFAULT_IMAGE and self._backend in self._find(name)[1]:
                    found.append(name)
            except BackendUnavailable:
                continue
        return sorted(found)

    def spec_with_image(self, spec: MachineSpec, name: str | None) -> MachineSpec:
        """Return `spec` with the latest build of the named image. A pool of an earlier build is dropped."""
        if name is None or name == DEFAULT_IMAGE:
            return spec
        build, backends = self._find(name)
        for outdated in [one for one in self._pools if one.image_name == name and one.image != build]:
            self._drop_pool(outdated)
        if build is None:
            known = ", ".join([DEFAULT_IMAGE, *self.names()])
            raise InvalidRequest(f"there is no image named {name!r}, only {known}; `firecell image build` makes one")
        if self._backend not in backends:
            remedy = f"firecell image build {name} --backend {self._backend}"
            raise InvalidRequest(f"the image {name} has not been packed for the {self._backend} backend; run: {remedy}")
        return dataclasses.replace(spec, image=build)

    def take_spare(self, spec: MachineSpec) -> LiveSandbox | None:
        return self._pools[spec].take() if spec in self._pools else None

    def keep_spares(self, spec: MachineSpec) -> None:
        """Start a pool for the spec's image. Call it after a start has succeeded, so that a broken image gets none."""
        is_usual = dataclasses.replace(spec, image=None) in self._pooled_specs
        if (spec.image or spec.root) and is_usual and self._pool_size and spec not in self._pools:
            self._pools[spec] = Pool(self._pool_size, lambda: self._start_spare(spec))

    async def close(self) -> None:
        self._pool_size = 0
        for spec in list(self._pools):
            self._drop_pool(spec)
        await self._closing.join()

    def _find(self, name: str) -> tuple[ImageBuild | None, list[str]]:
        from firecell._images.store import ImageStore

        try:
            image = ImageStore(self._data_dir).find(name)
        except PermissionError:
            raise BackendUnavailable(f"only root can run the images in {self._data_dir}") from None
        return (ImageBuild(name, image.manifest.build), image.backends()) if image else (None, [])

    def _drop_pool(self, spec: MachineSpec) -> None:
        self._closing.spawn(self._pools.pop(spec).close())
