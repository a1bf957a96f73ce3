"""The account that code runs as, on every backend."""

NAME = "user"
UID = 1000
HOME = "/home/user"
WRITABLE_FOLDERS = (HOME, "/tmp", "/dev/shm", "/var/cache")
