"""What a person has asked stays in force until a person ends it. So does a failure.

This is a record of its own, kept from the person's acts by the table of requests. It never asks the product
which requests are in force.
"""

from msgspec import Struct
from msgspec.structs import replace

from agent.api.upgrade import Phase, Upgrade

PAUSE, SPEC_PAUSED, ABORT, ROLLBACK = "the Freeze", "spec.paused", "the abort", "the rollback"
_STARTS_A_RUN = (
    "version",
    "binaries",
    "bundles",
    "hosts",
    "directories",
    "config",
    "restart",
    "reboot",
    "retry",
)


class Wishes(Struct, frozen=True):
    """Of one Upgrade. Its dicts are replaced and never changed, since forks share them."""

    upgrade: Upgrade
    # What holds its runs, and the hosts that are skipped. Each has the resource version that stored it.
    holds: dict = {}
    skips: dict = {}
    ever_skipped: frozenset = frozenset()
    # The holds that the stored status has shown to have taken effect.
    acknowledged: frozenset = frozenset()
    # A retry forgives whatever fails in this run, or has failed before it.
    forgiven: int = 0
    # The same for a change of spec.retry. It forgives less if the status then shows a run with nothing wrong.
    forgiven_by_spec: int = 0

    @property
    def run_id(self):
        return self.upgrade.status.run.id if self.upgrade.status.run else 0

    def forgives(self, run_id):
        return run_id <= max(self.forgiven, self.forgiven_by_spec)

    def after_request(self, asked):
        """Once that request is stored."""
        now = self
        if asked.get("retry"):
            now = replace(now._without(ABORT, ROLLBACK), skips={}, forgiven=now.run_id)
        if host := asked.get("rollback"):
            skips = {name: at for name, at in now.skips.items() if name != host}
            now = replace(now._without(ABORT)._with(ROLLBACK), skips=skips)
        if asked.get("abort"):
            now = now._with(ABORT)
        if hosts := asked.get("skip"):
            skips = dict.fromkeys(hosts, revision(now.upgrade)) | now.skips
            now = replace(now, skips=skips, ever_skipped=now.ever_skipped.union(hosts))
        return now._seeing_paused()

    def under(self, freezes):
        """`freezes` are those that a coordinator has acknowledged to be in force."""
        frozen = any(each.spec.covers(self.upgrade.name) for each in freezes)
        return self._with(PAUSE)._seeing_paused() if frozen else self._without(PAUSE)

    def after_change(self, upgrade):
        """Once the spec, the status or an annotation has changed."""
        old, now = self.upgrade, replace(self, upgrade=upgrade)
        if old.metadata.generation != upgrade.metadata.generation:
            return now._edited(old.spec, upgrade.spec)._seeing_paused()
        return now if old.status == upgrade.status else now._shown(old.status, upgrade.status)

    def _edited(self, old, new):
        now = self._with(SPEC_PAUSED) if new.paused else self._without(SPEC_PAUSED)
        if any(getattr(old, name) != getattr(new, name) for name in _STARTS_A_RUN):
            now = now._without(ABORT, ROLLBACK)
        if new.version not in (None, old.version):
            now = replace(now, skips={})
        return now if old.retry == new.retry else replace(now, forgiven_by_spec=now.run_id)

    def _shown(self, old, status):
        now, run = self._seeing_paused(), status.run
        # A new release that `agentctl upgrade` has taken under spec.follow counts as an edit of the version.
        if status.expedited != old.expedited and status.follow and status.follow.chosen != old.follow.chosen:
            now = replace(now._without(ABORT, ROLLBACK), skips={})
        if run is None:
            return now
        ends = run.ended and not (old.run and old.run.id == run.id and old.run.ended)
        if ends and status.phase is Phase.HALTED and ABORT in now.holds:
            return replace(now, acknowledged=now.acknowledged | {ABORT})
        going = status.phase in (Phase.PREPARING, Phase.ROLLING) and not status.message.startswith("halting")
        return replace(now, forgiven_by_spec=run.id - 1) if going and now.forgiven_by_spec == run.id else now

    def _seeing_paused(self):
        if self.upgrade.status.phase is not Phase.PAUSED:
            return self
        return replace(self, acknowledged=self.acknowledged | (self.holds.keys() & {PAUSE, SPEC_PAUSED}))

    def _with(self, hold):
        return replace(self, holds={hold: revision(self.upgrade)} | self.holds)

    def _without(self, *holds):
        kept = {hold: at for hold, at in self.holds.items() if hold not in holds}
        return replace(self, holds=kept, acknowledged=self.acknowledged.difference(holds))


def revision(stored):
    return int(stored.metadata.resource_version)


def holding(holds, run):
    """Those that apply to that run. No pause or Freeze keeps a host from going back."""
    return sorted(set(holds) - {PAUSE, SPEC_PAUSED, ROLLBACK} if run.rollback else holds)
