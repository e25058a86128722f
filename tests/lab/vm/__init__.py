"""A host that is a virtual machine, with a kernel and a page cache of its own."""
