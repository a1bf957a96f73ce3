"""What an agent does for a virtual machine, because the host can neither set nor see its inside."""

from typing import Any, Protocol


class VirtualMachine(Protocol):
    """The inside of a microVM or a gVisor sandbox. The `process` backend has none."""

    def renew(self, request: dict[str, Any]) -> None:
        """Take the clock, the entropy and the hostname that the host sent."""

    def confine_kernel(self) -> None:
        """Confine a new kernel or command. The agent itself still needs the system calls that this takes away."""

    def killed_for_memory(self, pid: int) -> bool: ...

    def memory_kills(self) -> int:
        """Return how many processes the memory limit has ended so far."""

    def take_peak_memory(self) -> int:
        """Return the most bytes in use since the last call."""
