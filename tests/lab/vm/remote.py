"""Runs commands in the virtual machine. Under emulation, ssh's handshake would cost more than most commands.

`remote.py serve ADDRESS BRIDGE` runs in the guest, and `remote.py run ADDRESS CMD...` beside the bridge.
The client sends the command's words, and then its input. The server answers in frames.
"""

import contextlib
import os
import select
import signal
import socket
import struct
import sys
import threading

PORT = 7022
# A stream's number and the length of what follows, or `_EXIT` and the exit status.
_FRAME = struct.Struct("!BI")
_EXIT, _WORDS = 0, 3
# As with ssh.
_LOST = 255


def serve(address, bridge):
    with socket.create_server((address, PORT)) as listener:
        while True:
            connection, (peer, _) = listener.accept()
            if peer == bridge:
                threading.Thread(target=_answer, args=(connection,)).start()
            else:
                connection.close()


def _answer(connection):
    with connection:
        _, size = _FRAME.unpack(connection.recv(_FRAME.size, socket.MSG_WAITALL))
        words = connection.recv(size, socket.MSG_WAITALL).split(b"\0")
        pipes = {stream: os.pipe() for stream in (1, 2)}
        ends = {0: connection.fileno(), **{stream: end for stream, (_, end) in pipes.items()}}
        actions = [(os.POSIX_SPAWN_DUP2, end, stream) for stream, end in ends.items()]
        pid = os.posix_spawnp(words[0], words, os.environ, file_actions=actions, setsigdef=[signal.SIGPIPE])
        for _, end in pipes.values():
            os.close(end)
        try:
            _relay({start: stream for stream, (start, _) in pipes.items()}, connection)
        finally:
            for start, _ in pipes.values():
                os.close(start)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection.sendall(_FRAME.pack(_EXIT, 128 - status if status < 0 else status))


def _relay(streams, connection):
    while streams:
        for ready in select.select(streams, [], [])[0]:
            if data := os.read(ready, 1 << 16):
                connection.sendall(_FRAME.pack(streams[ready], len(data)) + data)
            else:
                del streams[ready]


def run(address, *words):
    connection = socket.create_connection((address, PORT), timeout=20)
    connection.settimeout(None)
    # A machine that loses its power closes no connection.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        connection.setsockopt(socket.IPPROTO_TCP, option, 4)
    command = b"\0".join(map(os.fsencode, words))
    connection.sendall(_FRAME.pack(_WORDS, len(command)) + command)
    threading.Thread(target=_send_input, args=(connection,), daemon=True).start()
    answers = connection.makefile("rb")
    while len(head := answers.read(_FRAME.size)) == _FRAME.size:
        stream, number = _FRAME.unpack(head)
        if stream == _EXIT:
            return number
        output = (sys.stdout if stream == 1 else sys.stderr).buffer
        output.write(answers.read(number))
        output.flush()
    raise ConnectionError("the connection was closed")


def _send_input(connection):
    # A command need not read its input.
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 16):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    try:
        sys.exit({"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:]))
    except OSError as error:
        print(f"lab: no answer from the virtual machine: {error}", file=sys.stderr)
        sys.exit(_LOST)
