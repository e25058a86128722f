# shellcheck shell=sh
# What the deb and the rpm do to the agent's service. Nothing here touches k0s's.

# Left by an upgrade that found the service disabled, so that it stays so.
stay_off=/run/k0s-agent.stay-off

has_systemctl() { command -v systemctl >/dev/null; }
systemd_runs() { [ -d /run/systemd/system ]; }
openrc_runs() { ! systemd_runs && [ -d /run/openrc ]; }

# The daemon imports modules and starts children as it goes, so it must not run while its files change.
# Its journal lets the next one go on from wherever it was.
before_upgrade() {
    if openrc_runs; then
        [ -e /etc/runlevels/default/k0s-agent ] || : >"$stay_off"
        [ ! -e /etc/init.d/k0s-agent ] || rc-service k0s-agent stop
    elif has_systemctl; then
        systemctl --quiet is-enabled k0s-agent || : >"$stay_off"
        ! systemd_runs || systemctl stop k0s-agent
    fi
}

after_install() {
    ! systemd_runs || systemctl daemon-reload
    if [ -e "$stay_off" ]; then
        rm "$stay_off"
        echo "k0s-agent's service is disabled, so it is left stopped."
    elif openrc_runs; then
        /usr/bin/k0s-agent install
    elif has_systemctl; then
        # In an image that is being built, it starts at the first boot.
        systemctl --quiet enable k0s-agent
        ! systemd_runs || systemctl restart k0s-agent
    fi
}

before_removal() {
    if [ "${K0S_AGENT_FORCE:-}" = 1 ]; then
        # Even an agent that cannot run must be removable.
        /usr/bin/k0s-agent uninstall --force || true
    elif ! /usr/bin/k0s-agent uninstall; then
        echo "The package stays. To remove it all the same, set K0S_AGENT_FORCE=1." >&2
        exit 1
    fi
}

after_removal() {
    ! systemd_runs || systemctl daemon-reload
}

purge() {
    rm -rf /var/lib/k0s-agent /etc/k0s-agent /var/log/k0s-agent
}
