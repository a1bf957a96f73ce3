"""A microVM's use of CPU. The host cannot see how much of its memory a guest is using, so the agent tells that."""

from firecell._backends.base import Measurement
from firecell._backends.firecracker.jailer import FirecrackerJail
from firecell._backends.procfs import cpu_ms


class VmMeter:
    def __init__(self, jail: FirecrackerJail) -> None:
        self._jail = jail
        self._cpu_at_begin_ms = 0.0

    def begin(self) -> None:
        self._cpu_at_begin_ms = cpu_ms(self._jail.status())

    def end(self) -> Measurement:
        return Measurement(max(0, cpu_ms(self._jail.status()) - self._cpu_at_begin_ms), None)

    def memory_kills(self) -> int:
        return 0
