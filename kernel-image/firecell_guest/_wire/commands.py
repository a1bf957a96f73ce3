"""How a command's output travels. The host asks for each batch, so nothing is in flight when a stream breaks.

The host sends ACK, whose number is the offset that it wants next. The agent answers with DATA, whose number is the
offset at which it begins and whose parts each start with a stream's mark, or with a REPLY once there is no more.
The host sends END when it will not be back.
"""

STDOUT, STDERR = b"1", b"2"
# Whoever asks for this hears only of the end.
PAST_ALL_OUTPUT = 2**62
MAX_LISTED = 256
