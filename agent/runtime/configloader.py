"""Reads and checks the agent's config file."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from agent.api.errors import BadInput, refusal
from agent.api.meta import Json
from agent.api.rules import check
from agent.runtime import paths
from agent.runtime.config import FORMAT, Config, Downloads, Tls
from agent.runtime.documents import convert, load_written, read_text


def load_config(path: Path | None) -> Config:
    """Load and validate the config at `path`, or else at the default path.

    Only the default file may be missing.
    """
    if path is None:
        # A dangling symlink is an error: falling back to the defaults would lift its restrictions.
        if not os.path.lexists(paths.CONFIG_FILE):
            return Config()
        path = paths.CONFIG_FILE
    source = str(path)
    documents = load_written(read_text(path), source)
    if len(documents) > 1:
        raise BadInput(f"{source} has {len(documents)} YAML documents", "Merge them into one.")
    document = documents[0] if documents else {}
    # Check the format before the other fields, which a newer format may have renamed.
    stated = {"format": document.get("format")} if isinstance(document, dict) else document
    if (found := convert(stated, Config, source).format) != FORMAT:
        raise BadInput(
            f"{source} has format {found}, and this agent knows only {FORMAT}",
            f"Upgrade k0s-agent, or write the file in format {FORMAT}.",
        )
    config = convert(document, Config, source)
    faults = list(_blanks(document.get("metrics") or {}))
    config = check(config, "", faults)
    if faults:
        raise refusal(faults, source)
    return _with_absolute_paths(config, path.absolute().parent)


def _with_absolute_paths(config: Config, folder: Path) -> Config:
    """Return the config with its relative paths resolved against `folder`."""

    def path(file: str) -> str:
        return file and str(folder / file)

    tls, proxy = config.metrics.tls, config.downloads.proxy
    return replace(
        config,
        metrics=replace(
            config.metrics,
            tls=tls and Tls(path(tls.certificate), path(tls.key), tls.client_ca and path(tls.client_ca)),
        ),
        trusted_keys=tuple(map(path, config.trusted_keys)),
        downloads=Downloads(
            proxy=proxy and replace(proxy, password_file=path(proxy.password_file)),
            ca_files=tuple(map(path, config.downloads.ca_files)),
            credentials=tuple(
                replace(each, password_file=path(each.password_file), token_file=path(each.token_file))
                for each in config.downloads.credentials
            ),
        ),
    )


def _blanks(metrics: Json) -> Iterator[str]:
    """Report the keys under `metrics` that are present but have no value.

    Such a key would get its default, which serves anyone on every interface. The author may not have meant
    that.
    """
    if metrics.get("address", "") is None:
        yield 'metrics.address has no value: write host:port, or "" for no metrics'
    if metrics.get("tls", {}) is None:
        yield "metrics.tls has no value: give it a certificate and a key, or remove it"
    elif metrics.get("tls", {}).get("clientCA", "") is None:
        yield "metrics.tls.clientCA has no value: give it a path, or remove it"
