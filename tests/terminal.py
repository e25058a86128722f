"""Runs a command on a pseudo-terminal, as a person at a keyboard would."""

import os
import pty
import subprocess


def on_a_terminal(command, typed="", timeout=600):
    """`typed` waits in the terminal until the command reads it. Gives the result, with both streams in stdout."""
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, typed.encode())
        return subprocess.run(
            command,
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
            check=False,
        )
    finally:
        os.close(keyboard)
        os.close(terminal)
