from pathlib import Path

import pytest

from agent.api.errors import BadInput
from agent.cli.service import main
from agent.runtime import paths
from agent.runtime.config import Config, Credential, Downloads, Metrics, Proxy, Tls
from agent.runtime.configloader import load_config


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "CONFIG_FILE", tmp_path / "config.yaml")
    return paths.CONFIG_FILE


def test_only_the_default_file_may_be_missing(file):
    assert load_config(None) == Config()
    with pytest.raises(BadInput, match="No such file"):
        load_config(file)
    file.symlink_to("gone")
    with pytest.raises(BadInput, match="No such file"):
        load_config(None)


@pytest.mark.parametrize("text", ["", "# nothing\r\n", "\ufeff---\nformat: 1\nmetrics:\nallowedUrls:\n---\n"])
def test_a_file_that_sets_nothing_gives_the_defaults(file, text):
    file.write_text(text)
    assert load_config(None) == Config()


def test_every_key_is_read_and_normalised(file):
    file.write_text(
        "metrics: {address: ':9000'}\n"
        "allowedUrls: ['https://mirror.example', 'http://a:8080/k0s/', 'file:///srv/']\n"
        "allowedDirectories: [/data/, //srv//a]\n"
        "trustedKeys: [release.pem, /etc/a.pem]\n"
        "hookTimeout: 30s\n"
    )
    assert load_config(file) == Config(
        metrics=Metrics("0.0.0.0:9000"),
        allowed_urls=("https://mirror.example/", "http://a:8080/k0s/", "file:///srv/"),
        allowed_directories=("/data", "/srv/a"),
        trusted_keys=(str(file.parent / "release.pem"), "/etc/a.pem"),
        hook_timeout="30s",
    )


@pytest.mark.parametrize("address", ["", "[::]:9853", "localhost:1"])
def test_metrics_may_be_off_or_on_any_address(file, address):
    file.write_text(f"metrics: {{address: '{address}'}}")
    assert load_config(file).metrics.address == address


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("allowedURLs: []", "did you mean allowedUrls"),
        ("unsignedBundleUrls: ['*']", "must start with https://"),
        ("trusted_keys: []", "did you mean trustedKeys"),
        ("format: 2\nnewKey: 1", "has format 2"),
        ("- a", "must be a mapping"),
        ("format: 1\n---\nformat: 1", "2 YAML documents"),
        ("metrics: {address: }", "has no value"),
        ("metrics: {address: 9853}", "host:port"),
        ("metrics: {address: ':70000'}", "host:port"),
        ("allowedUrls: https://a/", "must be a list"),
        ("allowedUrls: [mirror.example]", "must start with https://"),
        ("allowedUrls: ['https://*.example/']", "no wildcard"),
        ("allowedDirectories: [/opt/..]", "absolute path"),
        ("trustedKeys: ['-----BEGIN PUBLIC KEY-----']", "path of a file"),
        ("downloads: {proxy: {url: 'socks5://a:1'}}", "must be http://host:port"),
        ("downloads: {proxy: {url: 'http://a:1', username: me}}", "both username and passwordFile"),
        ("downloads: {proxy: {url: 'http://a:1', bypass: [10.0.0.0/8]}}", "name or address"),
        ("downloads: {caFiles: ['']}", "path of a file"),
        ("downloads: {credentials: [{url: 'file:///a', tokenFile: t}]}", "must start with https://"),
        ("downloads: {credentials: [{url: 'https://a', username: me}]}", "either username"),
        (
            "downloads: {credentials: [{url: 'https://a', username: u, passwordFile: p, tokenFile: t}]}",
            "either",
        ),
        ("hookTimeout: 30", "with a unit"),
        ("hookTimeout: 0", "longer than zero"),
        ("reboot: {command: [systemctl reboot]}", "a program and then each argument"),
        ("reboot: {signalFile: reboot-required}", "absolute path"),
    ],
)
def test_a_fault_is_named_with_its_file(file, text, cause):
    file.write_text(text)
    with pytest.raises(BadInput, match=f"^{file}.*{cause}"):
        load_config(file)


@pytest.mark.parametrize(
    "text",
    [
        "proxy: {url: 'http://me:hunter2@a:1'}",
        "credentials: [{url: 'https://me:hunter2@a/', tokenFile: t}]",
        "credentials: [{url: 'https://a/', username: me, password: hunter2}]",
    ],
)
def test_a_secret_in_the_config_is_refused_and_not_repeated(file, text):
    file.write_text(f"downloads: {{{text}}}")
    with pytest.raises(BadInput) as caught:
        load_config(file)
    assert "hunter2" not in str(caught.value)


def test_the_stored_sample_of_format_1_opens():
    """Every later release must pass this with the sample as it is."""
    assert load_config(Path(__file__).parents[2] / "stored/config-1.yaml") == Config(
        metrics=Metrics("127.0.0.1:9853", Tls("/etc/a.crt", "/etc/a.key", "/etc/clients.pem")),
        allowed_urls=("https://mirror.example/k0s/",),
        allowed_directories=("/srv",),
        trusted_keys=("/etc/release.pem",),
        downloads=Downloads(
            Proxy("http://proxy.example:3128", "box", "/etc/proxy-password", (".site.example",)),
            ("/etc/site-ca.pem",),
            (
                Credential("https://mirror.example/k0s/", "edge", "/etc/mirror-password"),
                Credential("https://files.example/", token_file="/etc/token"),
            ),
        ),
        hook_timeout="1m",
    )


def test_the_daemon_refuses_a_newer_format_before_it_touches_anything(file, tmp_path, monkeypatch, capsys):
    file.write_text("format: 2\nrenamed: {}\n")
    monkeypatch.setattr("agent.runtime.daemon.run", lambda *_: pytest.fail("the daemon was started"))

    assert main(["run"]) == 2
    assert "has format 2, and this agent knows only 1. Upgrade k0s-agent" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [file]
