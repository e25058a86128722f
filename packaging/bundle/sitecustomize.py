"""Fits the bundled Python to the host. Python imports this by itself as it starts."""

import os
import signal
import sys

# The launcher, so that children are as isolated as their parent.
sys.executable = os.path.join(sys.prefix, "bin", "python")

# The bundled OpenSSL would look under its own prefix. These are Debian's, Red Hat's and SUSE's places.
for _bundle in (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
):
    if os.path.exists(_bundle):
        os.environ.setdefault("SSL_CERT_FILE", _bundle)
        break


# This Python was built for a glibc that had none of the three calls below, so it lacks them on any host.
# The numbers are the same on every architecture.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def _libc(function: str, *arguments: int | bytes) -> int:
    import ctypes

    wide = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = ctypes.CDLL(None, use_errno=True)[function](*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _memfd_create(name: str, flags: int = _MFD_CLOEXEC) -> int:
    return _libc("memfd_create", os.fsencode(name), flags)


def _pidfd_open(pid: int, flags: int = 0) -> int:
    return _libc("syscall", _SYS_PIDFD_OPEN, pid, flags)


def _pidfd_send_signal(pidfd: int, number: int) -> None:
    _libc("syscall", _SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


vars(os).setdefault("memfd_create", _memfd_create)
vars(os).setdefault("pidfd_open", _pidfd_open)
vars(signal).setdefault("pidfd_send_signal", _pidfd_send_signal)
