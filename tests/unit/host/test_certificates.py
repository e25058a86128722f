"""A certificate that a restart did not renew halts the run with its real cause."""

import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from msgspec.structs import replace

from agent.api.host import RestartStep, Role, Step
from agent.host import taskrunner, work
from agent.host.state import tasks
from tests.server import self_signed
from tests.unit.host.kit import INSTALL

CUSTOM = "does not recognise a custom CA"
NOT_ITS_OWN = "It renews only what it has signed, with a CA whose key it has"


def write_ca(path, name):
    certificate, key = self_signed(name=name, days_left=300)
    path.with_suffix(".crt").write_bytes(certificate)
    path.with_suffix(".key").write_bytes(key)


def issue(path, ca, days_left):
    key = serialization.load_pem_private_key(ca.with_suffix(".key").read_bytes(), None)
    issuer = x509.load_pem_x509_certificate(ca.with_suffix(".crt").read_bytes()).subject
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer, x509.Name([]), key.public_key(), 2, now, now + timedelta(days=days_left)
    )
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))


@pytest.fixture
def pki(tmp_path):
    (tmp_path / "pki/etcd").mkdir(parents=True)
    return tmp_path / "pki"


@pytest.fixture
def shortfall(pki, monkeypatch):
    """What a restart for certificates that last 30 days reports, if k0s has just left the files as they are."""
    (config := pki / "k0s.yaml").write_text("spec: {}")
    install = replace(INSTALL, role=Role.CONTROLLER, data_dir=str(pki.parent), config_file=str(config))
    monkeypatch.setattr(work, "_issued_by", lambda _: taskrunner.perform(tasks.ReadExpiries(install)))
    step = Step("h", "k0s", 1, restart=RestartStep(None, datetime.now(UTC), 30 * 86400))
    k0s = SimpleNamespace(started=time.clock_gettime(time.CLOCK_BOOTTIME) + 60)
    return lambda: work.shortfall(SimpleNamespace(step=step, install=install, reboot=None), k0s)


def test_a_custom_ca_is_named_as_the_cause_with_every_file_to_move(pki, shortfall):
    write_ca(pki / "ca", "Example Corp CA")
    write_ca(pki / "etcd/ca", "Example Corp etcd CA")
    issue(pki / "server.crt", pki / "ca", 2)
    issue(pki / "admin.crt", pki / "ca", 200)
    issue(pki / "etcd/peer.crt", pki / "etcd/ca", 3)

    said = shortfall()

    assert (
        CUSTOM in said and f"stop k0s there, move server.crt, etcd/peer.crt out of {pki}, and start" in said
    )


@pytest.mark.parametrize("case", ["the CA's key is elsewhere", "another CA of the same name signed it"])
def test_nobody_is_told_to_remove_a_certificate_that_k0s_could_not_issue_again(pki, shortfall, case):
    write_ca(pki / "ca", "Example Corp CA")
    issue(pki / "server.crt", pki / "ca", 2)
    if case == "the CA's key is elsewhere":
        (pki / "ca.key").unlink()
    else:
        write_ca(pki / "ca", "Example Corp CA")

    assert shortfall().endswith(NOT_ITS_OWN)
