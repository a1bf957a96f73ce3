"""Give a copy of the warm interpreter randomness of its own."""

import os
import random
import ssl
import tempfile

import numpy as np


def renew_randomness() -> None:
    # Libraries notice a fork by a changed pid, but a kernel's pid in its namespace can equal the template's.
    random.seed()
    np.random.seed()
    ssl.RAND_add(os.urandom(48), 48)
    tempfile._name_sequence = None  # type: ignore[attr-defined]
