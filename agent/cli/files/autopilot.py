"""Converts an Autopilot Plan to an Upgrade, with a warning for each setting that cannot be converted."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import field

from agent.api import constraints
from agent.api.errors import BadInput
from agent.api.meta import Data, Json, Metadata, Requirement, Selector
from agent.api.upgrade import Binary, Bundle, HostSelection, Upgrade, UpgradeSpec, Workers
from agent.api.validation import checked, lacks_checksum
from agent.cli.files.manifests import found_instead, is_plan, load_objects
from agent.rollout.cluster.snapshot import ROLE_LABEL
from agent.runtime.documents import convert

_WORD = r"[^\s!=<>(),]"
_HOSTNAME_LABEL = "kubernetes.io/hostname"


class _Static(Data):
    nodes: tuple[str, ...] = ()


class _Selector(Data):
    labels: str = ""
    fields: str = ""


class _Discovery(Data):
    static: _Static | None = None
    selector: _Selector | None = None


class _Limits(Data):
    concurrent: int = 1


class _Target(Data):
    discovery: _Discovery = _Discovery()
    limits: _Limits = _Limits()


class Targets(Data):
    controllers: _Target = _Target()
    workers: _Target = _Target()


class _Platform(Data):
    url: str
    sha256: str = ""


class _Update(Data):
    version: str
    platforms: dict[str, _Platform] = {}
    targets: Targets = Targets()
    forceupdate: bool = False


class _Airgap(Data):
    version: str = ""
    platforms: dict[str, _Platform] = {}
    workers: _Target = _Target()


class _Command(Data):
    update: _Update | None = field(default=None, name="k0supdate")
    airgapupdate: _Airgap | None = None


class _Spec(Data):
    commands: tuple[_Command, ...]
    id: str = ""
    timestamp: str = ""


class _Plan(Data):
    api_version: str
    kind: str
    spec: _Spec
    metadata: Json = {}
    status: Any = None


class _Choice(NamedTuple):
    """The hosts of one role that a Plan selects."""

    names: tuple[str, ...] = ()
    # The label selector. An empty tuple selects every host of the role, and None means no selector.
    requirements: tuple[Requirement, ...] | None = None


def import_plan(path: str) -> tuple[Upgrade, list[str]]:
    """Read a Plan from a file (`-` is standard input), and return the equivalent Upgrade and warnings."""
    return upgrade_for_plan(*load_objects(path))


def upgrade_for_plan(source: str, objects: list[Json]) -> tuple[Upgrade, list[str]]:
    plans = [each for each in objects if is_plan(each)]
    if not plans:
        raise BadInput(f"{source} holds no Autopilot Plan{found_instead(objects)}")
    if len(plans) > 1:
        raise BadInput(f"{source} holds {len(plans)} Plans", "Import them one at a time.")
    plan = convert(plans[0], _Plan, source)
    warnings: list[str] = []
    try:
        update = _first_update(plan.spec.commands, warnings)
        if update is None:
            spec = _bundles_alone(plan.spec.commands, warnings)
        else:
            bundles = _bundles(plan.spec.commands, update.version, update.targets.workers, warnings)
            spec = _spec(update, bundles, warnings)
    except BadInput as error:
        raise BadInput(f"{source}: {error.cause}", error.remedy) from None
    name = plan.metadata.get("name")
    valid = isinstance(name, str) and constraints.NAME.fits(name)
    return Upgrade(Metadata(str(name) if valid else "autopilot"), spec), warnings


def _first_update(commands: tuple[_Command, ...], warnings: list[str]) -> _Update | None:
    first = None
    for at, command in enumerate(commands):
        if command.update and first:
            warnings.append(
                f"spec.commands[{at}].k0supdate ({command.update.version}) is not carried over, since an "
                "Upgrade holds one command: import it from a Plan of its own."
            )
        first = first or command.update
    return first


def _bundles_alone(commands: tuple[_Command, ...], warnings: list[str]) -> UpgradeSpec:
    """Convert a Plan that has only airgapupdate commands.

    The resulting spec has no version, so it delivers image bundles and restarts nothing.
    """
    first = next((each.airgapupdate for each in commands if each.airgapupdate is not None), None)
    if first is None:
        raise BadInput("the Plan has no k0supdate or airgapupdate command")
    if not (bundles := _bundles(commands, first.version, first.workers, warnings)):
        raise BadInput("the Plan has no k0supdate command, and no bundle to carry over", " ".join(warnings))
    # No role requirement is added to the selector. Autopilot's worker discovery also finds the Node of a
    # controller+worker, and a controller without a kubelet takes no bundle anyway.
    names, requirements = _choice(first.workers.discovery, "worker", warnings, "airgapupdate")
    if requirements is None and not names:
        raise BadInput("the Plan selects no host that an Upgrade can name", " ".join(warnings))
    hosts = HostSelection(names or None, _selector(requirements) if requirements else None)
    return _checked(UpgradeSpec(bundles=bundles, hosts=None if requirements == () else hosts))


def _checked(spec: UpgradeSpec) -> UpgradeSpec:
    try:
        return checked(spec, need_checksums=False)
    except BadInput as error:
        raise BadInput(f"the Plan gives an Upgrade that is not valid: {error.cause}") from None


def _bundles(
    commands: tuple[_Command, ...], version: str, workers: _Target, warnings: list[str]
) -> tuple[Bundle, ...]:
    bundles = []
    for at, command in enumerate(commands):
        if (airgap := command.airgapupdate) is None:
            continue
        path = f"spec.commands[{at}].airgapupdate"
        if airgap.version.removeprefix("v") not in ("", version.removeprefix("v")):
            warnings.append(f"{path} is not carried over: it is for {airgap.version}, not {version}.")
            continue
        for arch, platform in _platforms(airgap.platforms, f"{path}.platforms", warnings):
            if platform.sha256:
                bundles.append(Bundle(arch, platform.url, platform.sha256))
            else:
                warnings.append(
                    f"{path}.platforms.linux-{arch} is not carried over, since it has no sha256: "
                    "add it to spec.bundles with the file's, or those hosts will lack the images."
                )
        if airgap.platforms and airgap.workers.discovery != workers.discovery:
            warnings.append(
                f"{path}.workers is not carried over: bundles go to every host of the Upgrade with a kubelet."
            )
    return tuple(dict.fromkeys(bundles))


def _spec(update: _Update, bundles: tuple[Bundle, ...], warnings: list[str]) -> UpgradeSpec:
    targets = update.targets
    if update.forceupdate:
        warnings.append(
            "forceupdate is not carried over: the checks always run, a host goes back only to the binary that "
            "it has kept, and a host that runs the version already is left alone."
        )
    if targets.controllers.limits.concurrent != 1:
        warnings.append(
            "targets.controllers.limits.concurrent is not carried over: controllers go one at a time."
        )
    if targets.workers.limits.concurrent < 1:
        raise BadInput("targets.workers.limits.concurrent must be at least 1")
    platforms = _platforms(update.platforms, "platforms", warnings)
    binaries = tuple(Binary(arch, platform.url, platform.sha256) for arch, platform in platforms)
    if not binaries:
        warnings.append("No platform is carried over, so the Upgrade downloads the official release.")
    unchecked = UpgradeSpec(
        version=update.version,
        binaries=binaries,
        bundles=bundles,
        hosts=hosts_of(targets, warnings),
        workers=Workers(max_unavailable=targets.workers.limits.concurrent),
    )
    spec = _checked(unchecked)
    warnings += [
        f"platforms.linux-{binary.arch} has no sha256 and is not the official release: "
        f"nothing is installed until you add the sha256 of the {binary.arch} binary to the Upgrade."
        for binary in spec.binaries
        if lacks_checksum(binary, spec.version or "")
    ]
    return spec


def _platforms(
    platforms: dict[str, _Platform], path: str, warnings: list[str]
) -> Iterator[tuple[str, _Platform]]:
    """Yield the architecture and platform of each entry that k0s-agent supports, and warn about the others."""
    for name, platform in platforms.items():
        system, _, arch = name.partition("-")
        if system == "linux" and constraints.ARCH.fits(arch):
            yield arch, platform
        else:
            warnings.append(
                f"{path}.{name} is not carried over: "
                "k0s-agent upgrades only linux-amd64, linux-arm64 and linux-arm hosts."
            )


def hosts_of(targets: Targets, warnings: list[str]) -> HostSelection | None:
    """Merge a Plan's controller and worker targets into one host selection. None selects every host."""
    reasons: list[str] = []
    controllers = _choice(targets.controllers.discovery, "controller", reasons)
    workers = _choice(targets.workers.discovery, "worker", reasons)
    if controllers.requirements:
        reasons.append(
            "targets.controllers.discovery.selector matched the labels of ControlNodes, and now matches "
            "those of Hosts and their Nodes: check the hosts with `agentctl apply --dry-run`."
        )
    requirements = controllers.requirements
    if requirements is not None and requirements != workers.requirements:
        requirements = (Requirement(ROLE_LABEL, "In", ("controller",)), *requirements)
        if workers.requirements is not None:
            labels = (targets.workers.discovery.selector or _Selector()).labels
            reasons.append(
                "targets.workers is not carried over, since an Upgrade has one selector and the controllers "
                f"need it: for the workers{f' with {labels}' if labels else ''}, "
                "import the Plan again without targets.controllers, and give that Upgrade another name."
            )
    elif requirements is None and workers.requirements is not None:
        requirements = (Requirement(ROLE_LABEL, "In", ("worker",)), *workers.requirements)
    warnings += reasons
    names = tuple(dict.fromkeys(controllers.names + workers.names))
    if requirements is None and not names:
        raise BadInput("the Plan selects no host that an Upgrade can name", " ".join(reasons))
    if requirements == ():
        return None
    return HostSelection(names or None, None if requirements is None else _selector(requirements))


def _choice(discovery: _Discovery, role: str, warnings: list[str], under: str = "targets") -> _Choice:
    """Return the hosts of one role that a Plan's `discovery` selects.

    As in Autopilot, `static` wins if it is present, even when empty. Otherwise `selector` applies, and with
    neither no host is selected.
    """
    path = f"{under}.{role}s.discovery"
    if discovery.static is not None:
        if discovery.selector is not None:
            warnings.append(f"{path}.selector is left out: Autopilot too ignores it beside `static`.")
        return _Choice(discovery.static.nodes)
    if discovery.selector is None:
        warnings.append(f"{path} is not given, so no {role} is selected, as in Autopilot.")
        return _Choice()
    labels, fields = discovery.selector.labels.strip(), discovery.selector.fields.strip()
    named = re.fullmatch(rf"metadata\.name==?({_WORD}+)", fields)
    if named and not labels:
        return _Choice((named[1],))
    # A selector that cannot be converted in full selects no host, since dropping a term would select more hosts.
    remedy = f"so no {role} is selected: list them in spec.hosts.names."
    if fields and not named:
        warnings.append(f"{path}.selector.fields ({fields}) is not carried over, {remedy}")
        return _Choice()
    terms = re.split(r",(?![^()]*\))", labels) if labels else []
    requirements = [found for term in terms if (found := _requirement(term.strip()))]
    if len(requirements) < len(terms):
        warnings.append(f"{path}.selector.labels ({labels}) is not understood, {remedy}")
        return _Choice()
    if named and (role == "controller" or not constraints.LABEL_VALUE.fits(named[1])):
        # The name cannot become a hostname label requirement: a controller without a kubelet has no Node to
        # carry that label, and a long name does not fit in a label value.
        warnings.append(f"{path}.selector.labels ({labels}) is left out: check that {named[1]} is meant.")
        return _Choice((named[1],))
    if named:
        # An Upgrade's `names` add hosts to its selector, whereas a Plan's field selector narrows the label
        # selector. So the name has to become a label requirement.
        requirements.append(Requirement(_HOSTNAME_LABEL, "In", (named[1],)))
        warnings.append(
            f"{path}.selector.fields ({fields}) now matches the label {_HOSTNAME_LABEL}, "
            "which is not always the Node's name: check the hosts with `agentctl apply --dry-run`."
        )
    return _Choice(requirements=tuple(requirements))


def _requirement(term: str) -> Requirement | None:
    """Parse one term of a label selector. Return None if the term is malformed or compares numbers."""
    if found := re.fullmatch(rf"(!?)\s*({_WORD}+)", term):
        return Requirement(found[2], "DoesNotExist" if found[1] else "Exists")
    if found := re.fullmatch(rf"({_WORD}+)\s*(==|=|!=)\s*({_WORD}*)", term):
        return Requirement(found[1], "NotIn" if found[2] == "!=" else "In", (found[3],))
    if found := re.fullmatch(rf"({_WORD}+)\s+(in|notin)\s*\(([^()]*)\)", term):
        values = tuple(value.strip() for value in found[3].split(","))
        return Requirement(found[1], "In" if found[2] == "in" else "NotIn", values)
    return None


def _selector(requirements: tuple[Requirement, ...]) -> Selector:
    labels: dict[str, str] = {}
    expressions = []
    for each in requirements:
        if each.operator == "In" and len(each.values) == 1 and each.key not in labels:
            labels[each.key] = each.values[0]
        else:
            expressions.append(each)
    return Selector(labels, tuple(expressions))
