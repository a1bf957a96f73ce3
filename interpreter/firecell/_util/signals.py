"""How a command that owns sandboxes is stopped."""

import signal


def termination_signals() -> list[signal.Signals]:
    """SIGTERM, and SIGHUP unless that is ignored, as under `nohup`."""
    hangup = getattr(signal, "SIGHUP", None)
    return [signal.SIGTERM, *([hangup] if hangup and signal.getsignal(hangup) is not signal.SIG_IGN else [])]


def treat_termination_as_ctrl_c() -> None:
    """`timeout` and CI systems stop a command with these, and a sandbox on a gateway would live on."""
    for number in termination_signals():
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
