"""The credentials that Kubernetes gives a pod."""

import os
from pathlib import Path

import msgspec

from agent.api.errors import BadInput
from agent.kube.kubeconfig import Kubeconfig, parse_kubeconfig

FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def load_service_account(folder: Path = FOLDER) -> Kubeconfig:
    """Load the pod's service account credentials.

    Give a `Client` this function and not its result, since the kubelet replaces the token every hour.
    """
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not port:
        raise BadInput(
            "no kubeconfig was given, and this is not a pod: KUBERNETES_SERVICE_HOST or _PORT is not set",
            "Give --kubeconfig FILE.",
        )
    if not os.path.exists(folder / "token"):
        raise BadInput(
            f"this pod has no service account token in {folder}",
            "Set automountServiceAccountToken: true, or give --kubeconfig FILE.",
        )
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    document = {
        "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
        "clusters": [{"name": "pod", "cluster": {"server": server, "certificate-authority": "ca.crt"}}],
        "users": [{"name": "pod", "user": {"tokenFile": "token"}}],
    }
    return parse_kubeconfig(msgspec.json.encode(document).decode(), "the pod's service account", folder)
