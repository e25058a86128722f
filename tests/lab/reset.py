"""`python -m tests.lab.reset HOST INIT` starts a host again that has rebooted itself."""

import sys

from .host import Host

if __name__ == "__main__":
    Host(*sys.argv[1:]).start()
