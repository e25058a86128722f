#!/bin/sh
# Installs this folder under /opt/k0s-agent, in place of any earlier release, and (re)starts the agent.
set -eu
umask 022
source=$(dirname "$(readlink -f "$0")")
home=/opt/k0s-agent

if [ "$(id -u)" != 0 ]; then
    echo "install.sh: run it as root." >&2
    exit 1
fi

# Each release has a folder of its own, so a running daemon keeps its files until it has been restarted.
mkdir -p "$home"
release=$(mktemp -d "$home/release.XXXXXX")
trap 'rm -rf "$release"' EXIT
cp -R "$source/." "$release"
chmod -R a+rX "$release"
if ! "$release/bin/k0s-agent" --version; then
    echo "install.sh: this build does not run here. It needs glibc 2.28 or later, and its own architecture." >&2
    exit 1
fi
# The service file is about to name these files, and must find them after a power cut.
sync -f "$release"
trap - EXIT
ln -sfn "$release" "$home/current"

# /usr is read-only on some systems.
bin=/usr/local/bin
[ -w "$bin" ] || bin=/opt/bin
mkdir -p "$bin"
ln -sf "$home/current/bin/k0s-agent" "$home/current/bin/agentctl" "$bin"
if [ -w /usr/local/share ]; then
    for folder in bash-completion/completions zsh/site-functions fish/vendor_completions.d; do
        mkdir -p "/usr/local/share/$folder"
        ln -sf "$home/current/share/$folder"/* "/usr/local/share/$folder"
    done
fi

"$release/bin/k0s-agent" install
for old in "$home"/release.*; do
    [ "$old" = "$release" ] || rm -rf "$old"
done
