"""Tests on a virtual machine, whose power cuts lose what was not synced. `make vm` runs them."""
