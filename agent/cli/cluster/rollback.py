"""`agentctl rollback`: takes hosts back to their last good version."""

import argparse

from agent.api.errors import BadInput


def rollback(args: argparse.Namespace) -> int:
    if args.local + args.all + (args.host is not None) != 1:
        raise BadInput(
            "give either HOST or --local, or --all for every host", "See `agentctl rollback --help`."
        )
    if args.local and (args.upgrade or args.kubeconfig or args.context):
        raise BadInput(
            "--local asks only this host's daemon, so it takes no --upgrade, --kubeconfig or --context"
        )
    # The imports are deferred because --local is for a host in trouble, which may be slow and short of memory.
    if args.local:
        from agent.cli.host.rollback import roll_back_here

        return roll_back_here(args)
    from agent.cli.cluster.goback import roll_back_all, roll_back_host

    return roll_back_all(args) if args.all else roll_back_host(args)
