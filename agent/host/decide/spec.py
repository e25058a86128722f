"""Follows everything in the Host's spec except the order: the step's preparation, directories, images and hooks."""

from agent.api.host import Host, Outcome
from agent.host.decide import directories, drainhooks, images, orders, owedhooks, preparation, staging
from agent.host.decide.draft import Draft
from agent.host.state.decision import Preparation, Tidy
from agent.k0s.install import Install

# The child processes whose work belongs to one particular step.
_OF_A_STEP = (staging.CHILD, preparation.CHILD, owedhooks.CHILD)


def follow(draft: Draft, host: Host) -> None:
    seen, install = draft.seen, draft.seen.k0s.install
    if seen.cluster.current:
        draft.record(orders.caught_up(host, draft.journal))
    at_rest = not (seen.journal.attempt or draft.journal.attempt)
    may_start = bool(at_rest and seen.cluster.current and install)
    drainhooks.advance(draft, host, install.role if install else "", may_start)
    if not at_rest:
        return
    step, was = host.spec.step, draft.memory.preparation
    if (was and was.step.hash) != (step and step.hash):
        wanted = step if orders.may_prepare(host, draft.journal) else None
        draft.remember(preparation=wanted and Preparation(wanted))
        if wanted:
            draft.remember(tidy=False)
            draft.look_again()
    if draft.awaits_look:
        same_step = _OF_A_STEP if was and was is draft.memory.preparation else ()
        for name in (directories.CHILD, images.LISTING, images.PULLING, *same_step):
            draft.leave_running(name)
    elif install:
        _prepare(draft, host, install)


def _prepare(draft: Draft, host: Host, install: Install) -> None:
    spec, step, k0s, now = host.spec, host.spec.step, draft.k0s, draft.memory.preparation
    if now and orders.may_prepare(host, draft.journal):
        switched = orders.outcome_of_step(host, draft.journal) is Outcome.SUCCEEDED
        now = preparation.advance(draft, now, k0s.to_repair(now.step) or k0s.running, spec, switched)
        now = owedhooks.advance(draft, now, install)
        draft.remember(preparation=now)
    if not draft.memory.tidy and (step is None or (now and preparation.done(now))):
        draft.actions.append(Tidy(install, step, k0s.version, finished=True))
        draft.remember(tidy=True)
    # An Upgrade's directories are created only after its binary is verified, so that a bad binary leaves the
    # host unchanged.
    proven = now and now.staging.staged(now.step.version)
    held = step.upgrade if step and step.version not in ("", k0s.version) and not proven else None
    wanted = [each for each in spec.directories if each.upgrade != held or each in draft.memory.directories]
    directories.advance(draft, wanted, install.data_dir)
    if k0s.running:
        images.advance(draft, spec, k0s.running)
