"""This host's k0s: its install, process, status socket, files and commands."""
