"""k0s-agent: upgrades a k0s cluster from its hosts."""

import sys

__version__ = "0.3.0"

# httpx loads its own command line if click and rich are installed, which takes 6 MiB and a tenth of a second.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
