"""What `sudo` and its monitor tell each other.

The client sends the length of its request with its three standard descriptors, the request as JSON, and then a byte for
each signal. The monitor sends a wait status whenever the command stops, and when it ends.
"""

import struct

ADDRESS = "\0firecell-sudo"
NUMBER = struct.Struct("i")
