"""The daemon's entry point. Its name is part of the control protocol, since another installation may start it."""

from firecell._provisioner.daemon import main

if __name__ == "__main__":
    main()
