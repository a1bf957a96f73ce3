"""Ways to wait on commands."""

from firecell import ExitEvent, OutputEvent

ECHO = "echo ready; exec cat"


def read_until(events, wanted):
    """Return the text up to and including the event that completes `wanted`."""
    text = ""
    while wanted not in text:
        event = next(events)
        assert not isinstance(event, ExitEvent), (text, event)
        text += event.text if isinstance(event, OutputEvent) else ""
    return text


def result_of(events):
    *_, last = events
    return last.result


def data_of(events, stream="stdout"):
    return b"".join(event.data for event in events if isinstance(event, OutputEvent) and event.stream == stream)


def started(box, command, ready="ready", **options):
    """Start a command, and return it with its events from the point where it printed `ready`."""
    running = box.commands.start(command, **options)
    read_until(events := running.follow(), ready)
    return running, events
