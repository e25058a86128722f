"""Installs the agent's namespace and CRDs. Every agent that can become the coordinator does this."""

import re

from agent import __version__
from agent.api.kinds import CRD, NAMESPACE_KIND
from agent.api.meta import GROUP, NAMESPACE
from agent.api.schema import crds
from agent.kube.client import Client, ignoring
from agent.rollout.cluster.writes import OURS

VERSION_ANNOTATION = f"{GROUP}/agent-version"


def install(client: Client) -> None:
    if client.get(NAMESPACE_KIND, NAMESPACE) is None:
        with ignoring(409):
            client.create(NAMESPACE_KIND, {"metadata": {"name": NAMESPACE, "labels": OURS}})
    for crd in crds():
        installed = client.get(CRD, crd["metadata"]["name"])
        with ignoring(409):
            if installed is None:
                client.create(CRD, crd)
            elif not is_newer(installed.metadata.annotations.get(VERSION_ANNOTATION, ""), __version__):
                metadata = {**crd["metadata"], "resourceVersion": installed.metadata.resource_version}
                client.patch(CRD, installed.name, {"metadata": metadata, "spec": crd["spec"]})


def is_newer(theirs: str, ours: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]

    return numbers(theirs) > numbers(ours)
