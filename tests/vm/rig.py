"""The one lab that these tests share, since each boot is dear: a controller, and the virtual machine."""

from tests.e2e import kit
from tests.faults.outside import HOSTS, UPGRADES, Outside
from tests.lab import agent_build, formation
from tests.vm.cuts import PATIENCE
from tests.vm.watcher import BIN, CANARY, JOURNAL, STAGING, STATE

NAME = "w1"


class Rig:
    def __init__(self, lab):
        self.lab, self.outside, self.host = lab, Outside(lab), lab.layout.host(NAME)
        self._agent = agent_build.venv()

    def prepare(self, agent=None):
        """Whatever the last test left, the host is at rest with that venv, or else with the checkout's."""
        self.outside.ask(UPGRADES, "DELETE")
        if not self.host.is_on:
            self.host.boot()
        # Only an agent that lacks an fsync leaves an empty journal.
        tidy = f"rm -f {BIN}/{CANARY} {STATE}/{CANARY}; [ -s {JOURNAL} ] || rm -f {JOURNAL}"
        self.host.run("sh", "-ec", tidy)
        if (agent := agent or agent_build.venv()) != self._agent:
            formation.install_agent(self.host, agent)
            self._agent = agent
        self.at_rest()
        # After a rollback it is the running binary already, and the next turn would rename nothing to it.
        self.host.run("rm", "-f", f"{STAGING}/k0s.previous")
        self.host.sync()

    def spec(self, fault=None):
        """Of an upgrade of the host to a new build."""
        return {**self.outside.spec([NAME], fault), "healthTimeout": "10m"}

    def running(self):
        """The version that k0s says it is, and the SHA-256 of the file at its path."""
        status = kit.eventually(self.host.k0s_status, "k0s's status", PATIENCE)
        return status["Version"], kit.sha256(self.lab, NAME)

    def boot_id(self):
        return self.host.run("cat", "/proc/sys/kernel/random/boot_id").stdout.strip()

    def at_rest(self):
        """Gives the Host's status once it is healthy, its Node is Ready in this boot, and no slot is left."""
        boot_id = self.boot_id()

        def settled():
            said = self.outside.ask(f"{HOSTS}/{NAME}")["status"]
            node = self.outside.ask(f"/api/v1/nodes/{NAME}")["status"]
            assert said.get("healthy") and said["phase"] in ("Idle", "RolledBack"), said
            assert node["nodeInfo"]["bootID"] == boot_id and kit.conditions(node)["Ready"], node
            assert (self.outside.slots(), self.outside.cordoned()) == ([], [])
            return said

        return kit.eventually(settled, f"{NAME} to be at rest", PATIENCE)
