"""Commands that inspect or act on the local host."""
