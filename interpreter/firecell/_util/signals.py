"""The signals that stop a command which owns sandboxes."""

import signal


def termination_signals() -> list[signal.Signals]:
    """List SIGTERM, and SIGHUP unless that is ignored, as under `nohup`."""
    hangup = getattr(signal, "SIGHUP", None)
    return [signal.SIGTERM, *([hangup] if hangup and signal.getsignal(hangup) is not signal.SIG_IGN else [])]


def treat_termination_as_ctrl_c() -> None:
    """Raise KeyboardInterrupt on these signals, or `timeout` and CI systems would leave a gateway's sandbox behind."""
    for number in termination_signals():
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
