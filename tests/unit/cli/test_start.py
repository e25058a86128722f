"""`upgrade` and `apply`: what they write."""

import json

import pytest

from agent.api.requests import EDITOR_ANNOTATION, REQUESTS_ANNOTATION

OLD, NEW = "v1.33.4+k0s.0", "v1.34.3+k0s.0"
SUM, OTHER_SUM = "a" * 64, "b" * 64
ARM = {"arch": "arm64", "url": "https://mirror.example/arm", "sha256": SUM}
AMD = {"arch": "amd64", "url": "https://mirror.example/amd", "sha256": SUM}
NEW_AMD = f"--arch amd64 --url https://mirror.example/new --sha256 {OTHER_SUM}"
OFFICIAL = f"https://github.com/k0sproject/k0s/releases/download/{OLD}/k0s-{OLD}-arm64"


def spec_of(api, name="k0s"):
    return api.objects["upgrades"][name]["spec"]


@pytest.fixture
def manifest(tmp_path):
    def write(*specs, **metadata):
        head = {"apiVersion": "k0s-agent.dev/v1alpha1", "kind": "Upgrade"}
        named = zip(("k0s", "second"), specs, strict=False)
        documents = [head | {"metadata": {"name": name, **metadata}, "spec": spec} for name, spec in named]
        (tmp_path / "upgrade.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
        return tmp_path / "upgrade.yaml"

    return write


def test_upgrade_creates_the_upgrade_from_its_flags(api, agentctl):
    flags = f"--url {ARM['url']} --sha256 {SUM.upper()} --arch aarch64 --hosts c1,w1 --hosts w2"
    done = agentctl("upgrade", NEW[1:], *flags.split(), "--max-unavailable=2", "--probation=5s", "--no-wait")

    assert (done.status, done.out) == (0, "Upgrade k0s created.\n")
    spec = spec_of(api)
    assert (spec["version"], spec["binaries"], spec["hosts"]) == (NEW, [ARM], {"names": ["c1", "w1", "w2"]})
    assert (spec["workers"]["maxUnavailable"], spec["probation"]) == (2, "5s")


def test_upgrade_changes_only_the_version_and_drops_the_earlier_checksums_and_waiver(api, agentctl):
    kept = {"probation": "7s", "hosts": {"names": ["w1"]}, "directories": [{"path": "/opt/a"}]}
    api.upgrade(version=OLD, binaries=[ARM | {"url": OFFICIAL}], allowMissingImages=True, **kept)

    done = agentctl("upgrade", NEW, "--no-wait")

    assert spec_of(api) == {"version": NEW, **kept}
    assert "keeps its earlier choice of hosts (w1)" in done.err


@pytest.mark.parametrize(
    ("flags", "binaries"),
    [
        ("", [AMD, ARM]),
        (f"--arch x86_64 --sha256 {OTHER_SUM}", [AMD | {"sha256": OTHER_SUM}, ARM]),
        ("--arch amd64 --url https://other.example/k0s", [AMD | {"url": "https://other.example/k0s"}, ARM]),
        (
            f"--arch arm --url file:///k0s --sha256 {SUM}",
            [AMD, ARM, {"arch": "arm", "url": "file:///k0s", "sha256": SUM}],
        ),
    ],
)
def test_upgrade_to_the_same_version_keeps_its_binaries(api, agentctl, flags, binaries):
    api.upgrade(binaries=[AMD, ARM])

    assert agentctl("upgrade", NEW, *flags.split(), "--no-wait").status == 0
    assert spec_of(api)["binaries"] == binaries


def test_a_checksum_alone_pins_the_official_release(api, agentctl):
    agentctl("upgrade", NEW, "--sha256", SUM, "--arch", "arm64", "--no-wait")

    url = "https://github.com/k0sproject/k0s/releases/download/v1.34.3%2Bk0s.0/k0s-v1.34.3%2Bk0s.0-arm64"
    assert spec_of(api)["binaries"] == [ARM | {"url": url}]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["1.34.3+k0s"], "version"),
        (["1.34", "--sha256", "a" * 64], "in full"),
        ([NEW, "--url", "https://mirror.example/k0s"], "sha256 is missing"),
        ([NEW, "--sha256", "abc"], "sha256"),
        ([NEW, "--arch", "arm64"], "--arch"),
        ([NEW, "--hosts", ""], "hosts.names is empty"),
        ([NEW, "--hosts", "w1", "--all-hosts"], "not allowed with"),
        ([NEW, "--max-unavailable", "0"], "maxUnavailable"),
        ([NEW, "--probation", "soon"], "probation"),
        ([NEW, "--name", "My Upgrade"], "--name"),
    ],
)
def test_bad_flags_write_nothing(api, agentctl, words, named):
    done = agentctl("upgrade", *words)

    assert (done.status, api.writes) == (2, [])
    assert named in done.err


def test_apply_replaces_the_spec_and_keeps_annotations(api, agentctl, manifest):
    api.upgrade(
        version=OLD,
        hosts={"names": ["w1"]},
        probation="7s",
        config={"spec": {"telemetry": {"enabled": False}}},
    )
    api.put("upgrades", "k0s", {"metadata": {"annotations": {REQUESTS_ANNOTATION: "{}"}}})

    done = agentctl(
        "apply", "-f", manifest({"version": NEW}, labels={"team": "a"}), "--no-wait", "-o", "json"
    )

    stored = api.objects["upgrades"]["k0s"]
    assert stored["spec"] == {"version": NEW}
    assert stored["metadata"]["annotations"].pop(EDITOR_ANNOTATION).startswith("ada (")
    assert stored["metadata"]["annotations"] == {REQUESTS_ANNOTATION: "{}"}
    assert stored["metadata"]["labels"] == {"team": "a"}
    assert (done.json()["kind"], done.json()["spec"]["version"]) == ("Upgrade", NEW)


def test_applying_the_same_file_again_writes_nothing(api, agentctl, manifest):
    file = manifest({"version": NEW})
    agentctl("apply", "-f", file, "--no-wait")

    assert agentctl("apply", "-f", file, "--no-wait").out == "Upgrade k0s unchanged.\n"
    assert len(api.writes) == 1


def test_several_upgrades_are_all_written_and_printed_as_a_list(api, agentctl, manifest):
    file = manifest({"version": NEW}, {"directories": [{"path": "/opt/a"}]})

    listed = agentctl("-o", "json", "apply", "-f", file, "--no-wait").json()

    assert [each["metadata"]["name"] for each in listed["items"]] == ["k0s", "second"]


@pytest.mark.parametrize("exists", [True, False])
def test_an_edit_in_between_is_not_overwritten(api, agentctl, exists):
    if exists:
        api.upgrade(version=OLD)
    api.before_write = [lambda: api.upgrade(version=OLD, probation="7s")]

    assert agentctl("upgrade", NEW, "--no-wait").status == 0
    assert spec_of(api) == {"version": NEW, "probation": "7s"}


@pytest.mark.parametrize("flags", [[], ["--no-wait"], ["--probation", "1s"]])
def test_the_same_halted_spec_points_to_retry(api, agentctl, flags):
    api.upgrade()
    api.status("Halted", "w1 rolled back")

    done = agentctl("upgrade", NEW, *flags)

    assert done.status == 1
    assert "already Halted with this spec: w1 rolled back" in done.err
    assert "agentctl retry" in done.err


def test_a_corrected_checksum_is_not_the_same_spec(api, agentctl):
    api.upgrade("Halted", binaries=[ARM])

    assert agentctl("upgrade", NEW, "--arch", "arm64", "--sha256", OTHER_SUM, "--no-wait").status == 0


@pytest.mark.parametrize("flag", ["--no-wait", "--dry-run"])
@pytest.mark.parametrize(
    ("sources", "flags", "lost"),
    [
        ({"binaries": [AMD]}, "", "amd64 binary"),
        ({"binaries": [AMD, ARM]}, NEW_AMD, "arm64 binary"),
        ({"binaries": [AMD], "bundles": [AMD]}, NEW_AMD, "bundles"),
    ],
)
def test_a_new_version_that_would_lose_its_mirror_is_refused(api, agentctl, flag, sources, flags, lost):
    api.upgrade(version=OLD, **sources)

    done = agentctl("upgrade", NEW, *flags.split(), flag)

    assert (done.status, api.writes) == (2, [])
    assert f"its own {lost} for {OLD}" in done.err and "agentctl apply -f" in done.err


def test_a_new_url_replaces_the_mirror(api, agentctl):
    api.upgrade(version=OLD, binaries=[AMD])

    assert agentctl("upgrade", NEW, *NEW_AMD.split(), "--no-wait").status == 0


def test_a_version_that_every_host_has_needs_no_mirror(api, agentctl):
    api.host("w1", version=NEW, kept={"version": OLD})
    api.upgrade(binaries=[AMD], bundles=[AMD])

    assert (agentctl("upgrade", OLD, "--no-wait").status, spec_of(api)) == (0, {"version": OLD})


def test_a_url_is_for_the_target_and_never_for_a_stop(api, agentctl):
    stop = AMD | {"version": "v1.33.8+k0s.1"}
    api.upgrade(binaries=[stop, AMD], bundles=[AMD])

    done = agentctl("upgrade", NEW, "--arch", "amd64", "--sha256", OTHER_SUM, "--no-wait")

    assert spec_of(api)["binaries"] == [stop, AMD | {"sha256": OTHER_SUM}]
    assert (spec_of(api)["bundles"], done.err) == ([AMD], "")


def test_a_complete_run_says_what_to_change_for_k0sctl_and_shows_no_value(api, agentctl, manifest):
    helm = {"repositories": [{"name": "r", "url": "https://charts.example", "password": "hunter2"}]}
    api.script = [lambda: api.status("Complete")]

    done = agentctl(
        "apply", "-f", manifest({"version": NEW, "config": {"spec": {"extensions": {"helm": helm}}}})
    )

    assert f"set spec.k0s.version to {NEW}" in done.out
    assert "spec.extensions.helm.repositories" in done.out and "hunter2" not in done.out


@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ("", {}),
        ("--max-unavailable 2", {"workers": {"maxUnavailable": 2}}),
        ("--probation 90s --max-unavailable 1", {"probation": "90s", "workers": {"maxUnavailable": 1}}),
        ("--no-allow-missing-images", {"allowMissingImages": False}),
    ],
)
def test_upgrade_writes_only_what_it_was_given(api, agentctl, flags, more):
    agentctl("upgrade", NEW, *flags.split(), "--no-wait")

    assert spec_of(api) == {"version": NEW, **more}


def test_apply_writes_no_default_and_keeps_empty_values_that_mean_something(api, agentctl, manifest):
    spec = {
        "hosts": {"selector": {}},
        "drain": {"enabled": False, "podSelector": {"matchLabels": {"a": ""}}},
        "directories": [{"path": "/opt/a"}],
        "config": {"spec": {"api": {"sans": [], "extraArgs": {}}}},
    }

    agentctl("apply", "-f", manifest(spec), "--no-wait")

    assert spec_of(api) == spec


def test_a_default_that_someone_else_wrote_is_left_alone(api, agentctl, manifest):
    api.upgrade(version=OLD, paused=False, gates=[])

    agentctl("apply", "-f", manifest({"version": NEW}), "--no-wait")

    assert api.writes[0][2]["spec"] == {"version": NEW}


@pytest.mark.parametrize("hosts", [{"names": ["w1"]}, {"selector": {"matchLabels": {"pool": "a"}}}])
def test_all_hosts_drops_an_earlier_choice(api, agentctl, hosts):
    api.upgrade(hosts=hosts)

    assert "--all-hosts" in agentctl("upgrade", NEW, "--no-wait").err
    done = agentctl("upgrade", NEW, "--all-hosts", "--no-wait")

    assert (spec_of(api), done.out, done.err) == ({"version": NEW}, "Upgrade k0s changed.\n", "")


def test_a_change_of_spec_retry_is_followed_and_not_called_halted_already(api, agentctl, manifest):
    api.upgrade("Halted")
    api.script = [lambda: api.status("Complete", run={"id": 2})]

    done = agentctl("apply", "-f", manifest({"version": NEW, "retry": "2"}))

    assert (done.status, done.err) == (0, "")
