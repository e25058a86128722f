# shellcheck shell=sh
# What `agentctl install` runs on a host, as root: `look`, `receive SHA256` or `install SHA256 FORMAT`.
# Each ends by describing the host, which saves a login. Nothing here touches k0s's service.
set -eu
umask 022
export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin
cd /
# Not under /tmp, where another user could swap the package.
inbox=/var/cache/k0s-agent-install

# One line for each fact, marked because a login script may print too.
fact() {
    printf 'k0s-agent: %s=%s\n' "$1" "$(printf %s "$2" | tr '\n' ' ')"
}

fail() {
    rm -rf "$inbox"
    fact error "$1"
    exit
}

receive() {
    rm -rf "$inbox"
    mkdir -p "$inbox"
    cat >"$inbox/part" || fail "the package could not be stored in $inbox"
    echo "$1  $inbox/part" | sha256sum -c - >/dev/null 2>&1 || fail "the package did not arrive whole"
    mv "$inbox/part" "$inbox/$1"
}

# apt and dnf are not used. They would need the network, and their hooks may restart other services.
unpack() {
    case $2 in
    deb) dpkg --install "$1" ;;
    rpm) rpm --upgrade --replacepkgs --oldpackage "$1" ;;
    tarball)
        mkdir -p "$inbox/tree" &&
            tar -xzf "$1" -C "$inbox/tree" --strip-components=1 &&
            flock -o /run/k0s-agent-install.lock sh "$inbox/tree/install.sh"
        ;;
    esac
}

install() {
    # With its output in a file, the installation goes on if the connection is lost.
    if unpack "$inbox/$1" "$2" </dev/null >"$inbox/log" 2>&1; then
        rm -rf "$inbox"
    elif grep -qE 'locked by|transaction lock' "$inbox/log"; then
        fact locked yes
    else
        fail "the $2 could not be installed: $(tail -n 6 "$inbox/log")"
    fi
}

dpkg_state() {
    dpkg-query -Wf '${db:Status-Status}' k0s-agent
}

installed_from() {
    if dpkg_state | grep -qvE 'not-installed|config-files'; then
        echo deb
    elif [ -e /usr/lib/k0s-agent ] && rpm -q k0s-agent >/dev/null; then
        echo rpm
    elif [ -e /opt/k0s-agent/current ]; then
        echo tarball
    elif command -v k0s-agent >/dev/null || [ -e /etc/systemd/system/k0s-agent.service ] || [ -e /etc/init.d/k0s-agent ]; then
        echo other
    fi
}

is_enabled() {
    [ -e /etc/runlevels/default/k0s-agent ] || systemctl --quiet is-enabled k0s-agent
}

look() {
    set +eu
    from=$(installed_from)
    bin=/usr/bin
    [ "$from" != tarball ] || bin=/opt/k0s-agent/current/bin
    fact distributions "$(. /etc/os-release && echo "$ID $ID_LIKE")"
    # A 32-bit system can run on a 64-bit kernel.
    fact machine "$(uname -m)$([ "$(getconf LONG_BIT)" = 32 ] && echo ' (32-bit)')"
    fact glibc "$(getconf GNU_LIBC_VERSION | cut -d ' ' -f 2)"
    fact writableUsr "$([ -w /usr/lib ] && echo yes)"
    fact init "$({ [ -d /run/systemd/system ] || [ -d /run/openrc ]; } && echo yes)"
    fact installed "$from"
    fact dpkg "$(dpkg_state)"
    fact enabled "$(is_enabled && echo yes)"
    fact inbox "$(ls "$inbox")"
    fact version "$("$bin/k0s-agent" --version | cut -d ' ' -f 2)"
    # Each start of the daemon makes its socket anew.
    fact started "$(stat -c '%i %y' /run/k0s-agent/agent.sock)"
    fact status "$("$bin/agentctl" status -o json)"
    fact slot "$("$bin/k0s-agent" slot)"
    fact end yes
}

[ "$1" = look ] || "$@"
look 2>/dev/null
