"""Fits the bundled Python to the host. Python imports this by itself as it starts."""

import os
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
