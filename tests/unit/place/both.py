"""Each step of a switch, for the binary and k0s.yaml together."""

from agent.host.files import placement


def keep(binary, running_exe, config_file):
    kept = placement.keep_binary(binary, running_exe)
    return placement.keep_config(config_file, kept) if config_file else kept


def install(binary, staged, config_file, config_text):
    placement.install_binary(binary, staged)
    if config_file:
        placement.install_config(config_file, config_text)


def restore(binary, config_file, kept):
    placement.restore_binary(binary, kept)
    if config_file:
        placement.restore_config(config_file, kept)
