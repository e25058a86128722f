#!/bin/sh
# runc, for hosts with no cgroup controllers: it leaves every limit out of a container's spec.
# containerd 1 has a setting for that, and containerd 2 has none.
# The host's /sys is read-only, so that of a privileged container must be too.
strip='
import json, sys
path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
with open(path) as file:
    spec = json.load(file)
spec["linux"].pop("resources", None)
spec["linux"].pop("cgroupsPath", None)
for mount in spec["mounts"]:
    if mount.get("type") == "sysfs":
        mount["options"] = [each for each in mount["options"] if each != "rw"] + ["ro"]
with open(path, "w") as file:
    json.dump(spec, file)
'
case " $* " in
    *" create --bundle "*) python3 -IS -c "$strip" "$@" || exit ;;
    *" update --resources"*) exit 0 ;;
esac
exec runc "$@"
