"""A controller's certificates and kubeconfigs, under k0s's file names.

Keys are ECDSA where k0s has RSA, since a dozen RSA keys would add seconds to each start.
"""

import ipaddress
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from . import kube
from .common import write
from .config import host_addresses
from .flags import seconds
from .layout import Layout

_PEM = serialization.Encoding.PEM
_OWN_ISSUERS = ("kubernetes-ca", "kubernetes-front-proxy-ca", "etcd-ca")


def _new_key() -> tuple[ec.EllipticCurvePrivateKey, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    plain = serialization.NoEncryption()
    return key, key.private_bytes(_PEM, serialization.PrivateFormat.TraditionalOpenSSL, plain)


def _name(common_name: str, group: str | None = None) -> x509.Name:
    parts = [(NameOID.ORGANIZATION_NAME, group), (NameOID.COMMON_NAME, common_name)]
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in parts if value])


def _draft(subject: x509.Name, issuer: x509.Name, key, lifetime: float, ca: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    unused = ("content_commitment", "data_encipherment", "key_agreement", "encipher_only", "decipher_only")
    usage = x509.KeyUsage(
        digital_signature=True,
        key_encipherment=not ca,
        key_cert_sign=ca,
        crl_sign=ca,
        **dict.fromkeys(unused, False),
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(minutes=5))
        .not_valid_after(now + timedelta(seconds=lifetime))
        .add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _common_name(name: x509.Name) -> str:
    return "".join(str(part.value) for part in name.get_attributes_for_oid(NameOID.COMMON_NAME))


class Authority:
    """The CA in `stem`.crt and .key, made on first use. `settings` is a `ca` of k0s.yaml."""

    def __init__(self, stem: Path, common_name: str, settings: dict) -> None:
        self._lifetime = seconds(settings.get("certificatesExpireAfter", "8760h"))
        if not stem.with_suffix(".crt").exists():
            key, key_pem = _new_key()
            name = _name(common_name)
            draft = _draft(name, name, key, seconds(settings.get("expiresAfter", "87600h")), ca=True)
            write(stem.with_suffix(".key"), key_pem, 0o640)
            write(stem.with_suffix(".crt"), draft.sign(key, hashes.SHA256()).public_bytes(_PEM))
        self.pem = stem.with_suffix(".crt").read_text()
        self._subject = x509.load_pem_x509_certificate(self.pem.encode()).subject
        self._key = serialization.load_pem_private_key(stem.with_suffix(".key").read_bytes(), None)

    def issue(self, stem: Path, common_name: str, group: str, hosts=()) -> dict[str, str]:
        """Write `stem`.crt and .key unless they are foreign, and return them as a kubeconfig's credentials."""
        if not self._is_foreign(stem.with_suffix(".crt")):
            self._sign(stem, common_name, group, hosts)
        return {
            "client-certificate-data": kube.b64(stem.with_suffix(".crt").read_bytes()),
            "client-key-data": kube.b64(stem.with_suffix(".key").read_bytes()),
        }

    def _is_foreign(self, leaf: Path) -> bool:
        """k0s goes by the issuer's name alone, and replaces what it cannot read."""
        try:
            issuer = x509.load_pem_x509_certificate(leaf.read_bytes()).issuer
        except (OSError, ValueError):
            return False
        return _common_name(issuer) not in (*_OWN_ISSUERS, _common_name(self._subject))

    def _sign(self, stem: Path, common_name: str, group: str, hosts) -> None:
        key, key_pem = _new_key()
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        draft = (
            _draft(_name(common_name, group), self._subject, key, self._lifetime, ca=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        if hosts:
            names = [_alternative_name(host) for host in dict.fromkeys(hosts) if host]
            draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
        pem = draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM)
        write(stem.with_suffix(".key"), key_pem, 0o640)
        write(stem.with_suffix(".crt"), pem)


def local_api_url(spec: dict) -> str:
    api = spec["api"]
    return f"https://{api['address'] if api.get('onlyBindToAddress') else 'localhost'}:{api['port']}"


def issue_cluster(layout: Layout, spec: dict) -> None:
    """Reissue every leaf certificate, as each controller start does."""
    pki, api = layout.pki, spec["api"]
    ca = Authority(pki / "ca", "kubernetes-ca", api.get("ca", {}))
    front_proxy = Authority(pki / "front-proxy-ca", "kubernetes-front-proxy-ca", api.get("ca", {}))
    front_proxy.issue(pki / "front-proxy-client", "front-proxy-client", "front-proxy-client")
    if not (pki / "sa.key").exists():
        key, key_pem = _new_key()
        public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        write(pki / "sa.pub", public)
        write(pki / "sa.key", key_pem, 0o640)

    for stem, user, group in (
        ("admin", "kubernetes-admin", "system:masters"),
        # One identity for all its controllers spares it a token request for each when it takes over.
        ("ccm", "system:kube-controller-manager", "system:masters"),
        ("scheduler", "system:kube-scheduler", "system:kube-scheduler"),
    ):
        text = kube.kubeconfig(
            local_api_url(spec), ca.pem, "user", ca.issue(pki / stem, user, group), "local"
        )
        write(pki / f"{stem}.conf", text, 0o600)
    ca.issue(pki / "apiserver-kubelet-client", "apiserver-kubelet-client", "system:masters")

    service_address = str(ipaddress.ip_network(spec["network"]["serviceCIDR"], strict=False)[1])
    hosts = ["localhost", "127.0.0.1", socket.gethostname(), service_address, *host_addresses()]
    hosts += ["kubernetes", "kubernetes.default", "kubernetes.default.svc"]
    hosts += [api["address"], api.get("externalAddress"), *api.get("sans", [])]
    ca.issue(pki / "server", "kubernetes", "kubernetes", hosts)
    ca.issue(pki / "k0s-api", "k0s-api", "kubernetes", hosts)


def issue_etcd(layout: Layout, spec: dict, peer_address: str) -> None:
    folder = layout.pki / "etcd"
    ca = Authority(folder / "ca", "etcd-ca", spec["storage"].get("etcd", {}).get("ca", {}))
    loopback = ("localhost", "127.0.0.1")
    ca.issue(layout.pki / "apiserver-etcd-client", "apiserver-etcd-client", "apiserver-etcd-client", loopback)
    ca.issue(folder / "server", "etcd-server", "etcd-server", loopback)
    ca.issue(folder / "peer", peer_address, "etcd-peer", [peer_address])


def node_request(node: str) -> tuple[bytes, bytes]:
    """A new key, and a signing request for a kubelet's client certificate."""
    key, key_pem = _new_key()
    request = x509.CertificateSigningRequestBuilder(_name(f"system:node:{node}", "system:nodes"))
    return key_pem, request.sign(key, hashes.SHA256()).public_bytes(_PEM)
