"""How a command that owns sandboxes is stopped."""

import signal


def stop_as_on_ctrl_c() -> None:
    """`timeout` and CI systems stop a command with these, and a sandbox on a gateway would live on."""
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
