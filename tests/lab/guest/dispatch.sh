#!/bin/bash
# Installed under the name of each Kubernetes server. A k0s that embeds no programs finds this on
# its PATH, and gets the Kubernetes that it names, as if it had extracted it.
name=${0##*/}

# A child that k0s started as another user cannot read its parent's exe link.
k0s=/proc/$PPID/exe
called=$(tr '\0' '\n' </proc/$PPID/cmdline | head -n 1)
[ -x "$k0s" ] || k0s=$called
case ${_K0S_MANAGED-}:${called##*/} in
    yes:* | *k0s*) ;;
    *) k0s=/usr/local/bin/k0s ;;
esac

memo=/run/lab/kubernetes-$(stat -Lc %i-%s-%Y "$k0s")
if ! { read -r version <"$memo"; } 2>/dev/null; then
    version=$("$k0s" version --json | sed -n 's/.*"kubernetes": *"v\{0,1\}\([0-9.]*\).*/\1/p')
    [ -z "$version" ] || { echo "$version" >"$memo.$$" && mv -f "$memo.$$" "$memo"; } 2>/dev/null
fi

program=/opt/lab/kubernetes/$version/$name
if [ ! -x "$program" ]; then
    echo "$name: the lab has not fetched Kubernetes '$version', which $k0s names" >&2
    exit 127
fi
case $name:${1-} in
    *:--version) ;;
    kubelet:* | kube-apiserver:*) set -- "--version=v$version+k0s" "$@" ;;
esac
# k0s knows a child that outlived it by the name that it was started under.
exec -a "$0" "$program" "$@"
