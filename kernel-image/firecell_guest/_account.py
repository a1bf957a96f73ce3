"""The account that code runs as, on every backend."""

from firecell_guest._wire.folders import HOME as HOME
from firecell_guest._wire.folders import WRITABLE_FOLDERS as WRITABLE_FOLDERS

NAME = "user"
UID = 1000
