"""Sends one notification through Apprise. This runs in a child process, since Apprise takes much memory."""

import logging
import os
import warnings
from pathlib import Path

import certifi

from agent.api.errors import AgentError
from agent.api.notifications import Notification
from agent.host.downloads.remote import proxy_environment, trusted_certificates
from agent.runtime.config import Downloads
from agent.runtime.programs import memory_file


def send(url: str, notification: Notification, settings: Downloads) -> bool:
    """Return True once the receiver has accepted the notification. No error quotes any part of the URL."""
    # Apprise and the libraries under it put URLs and the receiver's answers into their logs and warnings.
    logging.disable()
    warnings.simplefilter("ignore")
    with memory_file() as certificates:
        # The hosted coordinator's image may have no CAs of its own, so Apprise's usual ones stay trusted.
        certificates.write(Path(certifi.where()).read_bytes() + trusted_certificates(settings).encode())
        certificates.flush()
        # Apprise takes its proxy and its CAs only from the environment.
        os.environ |= proxy_environment(settings)
        os.environ["REQUESTS_CA_BUNDLE"] = f"/proc/self/fd/{certificates.fileno()}"
        try:
            return _notify(url, notification)
        except AgentError:
            raise
        except Exception as error:
            # A traceback would go to the agent's log, and the error's text may hold the URL.
            raise AgentError(f"Apprise failed with {type(error).__name__}", "Check the URL.") from None


def _notify(url: str, notification: Notification) -> bool:
    import apprise
    from urllib3.util import ssl_

    # On Python 3.13, urllib3 turns on a strict mode that rejects many corporate CAs, which downloads accept.
    # It has no setting for that.
    vars(ssl_)["VERIFY_X509_STRICT"] = 0

    # Some URLs can name a local file as a template or a key. Whoever writes the Secret must not get to read
    # this host's files.
    asset = apprise.AppriseAsset(allow_path=[], interpret_emojis=False)
    service = apprise.Apprise.instantiate(url, asset)
    if service is None:
        raise AgentError(
            "Apprise cannot use that URL", "Try it with `apprise --dry-run`. It may not name a file."
        )
    accepted = apprise.Apprise(service, asset).notify(
        notification.body,
        notification.title,
        notification.severity.value,
        # Apprise then escapes the text for a receiver that expects HTML or Markdown.
        body_format=apprise.NotifyFormat.TEXT,
    )
    if not accepted:
        remedy = "Check the receiver, and try the URL with `apprise -vv`."
        raise AgentError("the receiver cannot be reached, or has refused the notification", remedy)
    return True
