"""The limits in docs/reference/limits.md are those of the code."""

import re
from pathlib import Path

from agent.api import configrules
from agent.coordinator import gatereader
from agent.host.downloads import releaselist
from agent.host.files.journal import LARGEST
from agent.k0s import settings
from agent.k0s.init import service, shell, shellsyntax, tree
from agent.kube import client
from agent.rollout.cluster import inventory
from agent.runtime import answers, daemon, documents, supervision, yamltree
from agent.runtime.metrics import server as metrics
from agent.runtime.programs import MOST_OUTPUT

PAGE = (Path(__file__).parents[3] / "docs/reference/limits.md").read_text()
UNITS = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20}


def test_the_table_of_limits_is_true():
    section = PAGE.partition("## Input")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*) \| ([0-9].*) \|$", section, re.MULTILINE)

    stated = {
        name: [
            int(number.replace(",", "")) * UNITS[unit]
            for number, unit in re.findall(r"(\d[\d,]*)( [KM]iB)?", limits)
        ]
        for name, limits in rows
    }

    assert stated == {
        "An Upgrade, Plan, kubeconfig, k0s.yaml or agent config": [documents.MAX_BYTES],
        "YAML, with aliases expanded": [yamltree.MAX_DEPTH, yamltree.MAX_VALUES, yamltree.MAX_CHARACTERS],
        "A join token, unpacked": [settings.LARGEST_TOKEN],
        "A service's files": [tree.LARGEST_FILE, tree.MOST_READ, tree.MOST_MATCHES],
        "k0s's command line": [service.MOST_WORDS, service.LONGEST_COMMAND],
        "An OpenRC or wrapper script": [shellsyntax.MOST_WORDS, shell.MOST_BLOCKS, shellsyntax.MOST_EXPANDED],
        "An API server's answer": [client.LARGEST_ANSWER, client.LARGEST_EVENT],
        "An answer of k0s's status socket or etcd": [answers.LARGEST_ANSWER],
        "A Prometheus gate's answer": [gatereader.MOST_BYTES],
        "A list of releases": [releaselist.SIZE_LIMIT, daemon.LIST_TIMEOUT],
        "The output of k0s, systemctl or an exec plugin": [MOST_OUTPUT],
        "An Upgrade's `config.spec`, from the API": [configrules.DEEPEST],
        "A request for the metrics": [metrics.LARGEST_REQUEST, metrics.MOST_CLIENTS],
        "The agent's log under OpenRC": [supervision.LARGEST_LOG],
        "The journal": [LARGEST],
        "A worker's status, which is cut and not refused": [inventory.LONGEST_TEXT, inventory.MOST_ENTRIES],
    }
