"""Why the proxy did not complete a connection, in words for the code that asked for it."""


class EgressError(Exception):
    """A refusal or a failure. Its text goes into a status line: one line of ASCII that quotes nothing unchecked."""

    outcome: str
    status: int

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status or self.status

    def as_http(self, with_body: bool = True) -> bytes:
        # The status line is all that a client shows of a tunnel that was not opened.
        line = f"firecell: {self}".encode("ascii", "replace")
        fields = b"Content-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n" % (len(line) + 1)
        head = b"HTTP/1.1 %d %s\r\n%sFirecell-Outcome: %s\r\n\r\n" % (self.status, line, fields, self.outcome.encode())
        return head + line + b"\n" if with_body else head


class EgressRefused(EgressError):
    outcome = "refused"
    status = 403


class EgressFailed(EgressError):
    outcome = "failed"
    status = 502
