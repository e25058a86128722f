#!/bin/sh
# boot.sh ROOTFS HOST_DIR SHARE RELEASES NAME ADDRESS GATEWAY INIT
# The first process of a host: it builds the mounts, and then becomes the init system.
set -eu
rootfs=$1 dir=$2 share=$3 releases=$4 name=$5 address=$6 gateway=$7 init=$8
root=$dir/root

# As the machine's real root, an init system would rewrite the machine's kernel settings.
read -r inside outside _ </proc/self/uid_map
if [ "$inside" != 0 ] || [ "$outside" = 0 ] || [ $$ != 1 ]; then
    echo "refusing to boot: not the first process of the lab's user namespace" >&2
    exit 1
fi

# The lab writes a line once it has plugged in eth0.
read -r _
exec </dev/null
ip -batch - <<END
link set lo up
address add $address/24 dev eth0
link set eth0 up
route add default via $gateway
END

mount -t overlay -o "userxattr,lowerdir=$rootfs,upperdir=$dir/upper,workdir=$dir/work" overlay "$root"
cd "$root"
mkdir -p var/lib/k0s opt/lab-releases .machine
mount --bind "$dir/data" var/lib/k0s
mount --bind -o ro "$share" opt/lab
mount --bind -o ro "$releases" opt/lab-releases
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty; do
    : >"dev/$device"
    mount --bind "/dev/$device" "dev/$device"
done
mkdir dev/pts
mkdir -m 1777 dev/shm run/lab
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s null dev/kmsg
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr

# The kernel has one boot id, and software tells a reboot from a restart by it.
cat proc/sys/kernel/random/uuid >run/lab/boot_id
mount --bind run/lab/boot_id proc/sys/kernel/random/boot_id
echo 1 >proc/sys/net/ipv4/ip_forward

pivot_root . .machine
cd /
hash -r
umount -l /.machine
rmdir /.machine
mount --make-rshared /
hostname "$(cat /etc/hostname 2>/dev/null || echo "$name")"

if [ -e /etc/lab/saboteur.py ]; then
    python3 -IS /etc/lab/saboteur.py &
fi

# A real host has one init system, so the commands of the other must not be found.
if [ "$init" = openrc ]; then
    rm -f /usr/bin/systemctl /usr/bin/journalctl
    exec openrc-init
fi
rm -f /usr/*bin/openrc* /usr/*bin/rc-service /usr/*bin/rc-update /usr/*bin/rc-status
exec /usr/lib/systemd/systemd
