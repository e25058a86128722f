#!/busybox sh
# The virtual machine's first process: it mounts the disks, sets up the network, and becomes systemd.
# The kernel passes on `address` and `gateway` from its command line.
set -eu
/busybox mkdir -p /bin /debug /dev /proc /root
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
for module in /modules/*; do
    insmod "$module"
done

ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up
ip route add default via "$gateway"
echo 1 >/proc/sys/net/ipv4/ip_forward

# Each switch between processes empties QEMU's caches, so let one run for 40 ms.
mount -t debugfs debug /debug
echo 40000000 >/debug/sched/base_slice_ns
umount /debug

# What was not synced must stay in memory for as long as a test takes.
echo 360000 >/proc/sys/vm/dirty_expire_centisecs
echo 0 >/proc/sys/vm/dirty_writeback_centisecs

mount -t ext4 -o noatime /dev/vda /root
# By default ext4 covers for a missing fsync: it commits every 5 s, and writes a file out that is renamed over another.
for disk in vdb:/usr/local/bin vdc:/var/lib/k0s-agent; do
    mkdir -p "/root${disk#*:}"
    mount -t ext4 -o noatime,noauto_da_alloc,commit=3600 "/dev/${disk%:*}" "/root${disk#*:}"
done
for share in lab lab-releases; do
    mkdir -p "/root/opt/$share"
    mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 "$share" "/root/opt/$share"
done

umount /proc
mount --move /dev /root/dev
exec switch_root /root /usr/lib/systemd/systemd
