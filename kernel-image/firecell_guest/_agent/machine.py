"""What an agent does for a virtual machine, because the host can neither set nor see its inside."""

from typing import Any, Protocol


class VirtualMachine(Protocol):
    def renew(self, request: dict[str, Any]) -> None:
        """Take the clock, the entropy and the hostname that the host sent."""

    def confine_kernel(self) -> None:
        """Called in each new kernel. The agent itself still needs the system calls that this takes away."""

    def killed_for_memory(self, pid: int) -> bool: ...

    def memory_kills(self) -> int:
        """How many processes the memory limit has ended so far."""

    def take_peak_memory(self) -> int:
        """The most bytes in use since the last call."""
