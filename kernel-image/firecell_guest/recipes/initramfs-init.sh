#!/busybox sh
[ $$ = 1 ] || exit 1
# The first program of a microVM. The first drive is the image. The second is a tar archive of firecell's own guest
# code, which is kept out of the image so that a new firecell needs only a new snapshot.
set -e

/busybox mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do
    /busybox insmod "$module"
done
/busybox mount -t ext4 -o ro,nosuid,nodev /dev/vda /root
/busybox mount -t tmpfs -o mode=755 tmpfs /root/opt/firecell
/busybox tar -x -f /dev/vdb -C /root/opt/firecell
/busybox mount -o move /dev /root/dev
exec /busybox switch_root /root /opt/firecell/init
