"""Which certificates a controller's start renews, and for how long."""

import time
from collections.abc import Callable
from datetime import datetime

import pytest

from tests.contract.observe import DATA, await_status, end_leftovers, read, service
from tests.lab import conda, kubernetes
from tests.lab.cluster import Lab

PKI = f"{DATA}/pki"
AUTHORITIES = ("ca", "front-proxy-ca", "etcd/ca")
OF_THE_API = (
    "admin",
    "apiserver-kubelet-client",
    "ccm",
    "front-proxy-client",
    "k0s-api",
    "scheduler",
    "server",
)
OF_ETCD = ("apiserver-etcd-client", "etcd/peer", "etcd/server")
HOUR = 3600


@pytest.fixture(scope="module")
def lab(start_module_lab: Callable[..., Lab], new: str) -> Lab:
    return start_module_lab(workers=0, version=new, no_agent="all")


def restart(lab: Lab) -> None:
    service(lab, "c1", "stop")
    end_leftovers(lab, "c1")
    service(lab, "c1", "start")
    await_status(lab, "c1")


def contents(lab: Lab, *names: str) -> dict[str, str]:
    return {name: read(lab, "c1", f"{PKI}/{name}.crt") for name in names}


def hours_left(lab: Lab, *names: str) -> dict[str, int]:
    def left(name: str) -> int:
        asked = ("-noout", "-enddate", "-dateopt", "iso_8601")
        said = lab.on("c1", "openssl", "x509", "-in", f"{PKI}/{name}.crt", *asked).stdout
        end = datetime.fromisoformat(said.strip().removeprefix("notAfter="))
        return round((end.timestamp() - time.time()) / HOUR)

    return {name: left(name) for name in names}


def test_a_start_renews_every_leaf_for_a_year_but_no_authority_and_no_foreign_leaf(lab: Lab):
    foreign = ("-keyout", f"{PKI}/k0s-api.key", "-out", f"{PKI}/k0s-api.crt", "-subj", "/CN=another-issuer")
    lab.on("c1", "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", *foreign)
    names = (*AUTHORITIES, *OF_THE_API, *OF_ETCD)
    before = contents(lab, *names)

    restart(lab)

    kept = {name for name, text in contents(lab, *names).items() if text == before[name]}
    assert kept == {*AUTHORITIES, "k0s-api"}
    renewed = {*names} - kept
    assert hours_left(lab, *renewed) == dict.fromkeys(renewed, 8760)


def test_the_api_and_etcd_each_have_a_setting_for_their_leaves_lifetime(lab: Lab, new: str):
    if conda.numbers(kubernetes.upstream(new)) < (1, 33, 1):
        pytest.skip("k0s has these settings from 1.33.1")
    lab.on("c1", "rm", f"{PKI}/k0s-api.crt", f"{PKI}/k0s-api.key")
    config = read(lab, "c1", "/etc/k0s/k0s.yaml")
    for section, lifetime in (("  api:\n", "48h"), ("    etcd:\n", "72h")):
        indent = " " * (section.index(section.strip()) + 2)
        setting = f"ca: {{expiresAfter: 87600h, certificatesExpireAfter: {lifetime}}}"
        config = config.replace(section, f"{section}{indent}{setting}\n")
    lab.on("c1", "tee", "/etc/k0s/k0s.yaml", input=config)

    restart(lab)

    assert hours_left(lab, *OF_THE_API) == dict.fromkeys(OF_THE_API, 48)
    assert hours_left(lab, *OF_ETCD) == dict.fromkeys(OF_ETCD, 72)
