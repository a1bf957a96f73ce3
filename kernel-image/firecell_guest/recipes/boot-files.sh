#!/bin/bash
[ -f /.firecell/initramfs-init.sh ] || exit 1
# Runs inside Debian's root, and leaves vmlinux and initramfs in /boot. $1 names Debian's kernel metapackage.
set -euo pipefail
cd /tmp

# The packages are unpacked and not installed, which would bring a boot loader's worth of tools.
apt-get update
kernel=$(apt-cache depends "$1" | awk '$2 ~ /^linux-image-[0-9]/ { print $2; exit }')
apt-get -o APT::Sandbox::User=root download "$kernel" busybox-static zstd
for package in *.deb; do
    dpkg-deb -x "$package" unpacked
done
release=${kernel#linux-image-}
mv unpacked/usr/lib/modules /usr/lib/
depmod "$release"

# Firecracker boots the ELF file inside the bzImage. The header says where that is, and its last 4 bytes are a length.
image=unpacked/boot/vmlinuz-$release
header() { od -An -tu"$2" -j "$1" -N "$2" "$image"; }
start=$(( ($(header 497 1) + 1) * 512 + $(header 584 4) ))
dd if="$image" iflag=skip_bytes,count_bytes skip="$start" count=$(( $(header 588 4) - 4 )) bs=1M status=none \
    | unpacked/usr/bin/zstd -d > /boot/vmlinux

mkdir -p early/{dev,modules,root}
install unpacked/usr/bin/busybox early/busybox
install /.firecell/initramfs-init.sh early/init
order=10
for module in $(modprobe -S "$release" --show-depends -a virtio_mmio virtio_blk vmw_vsock_virtio_transport \
    | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    order=$((order + 1))
    early/busybox xzcat "$module" > "early/modules/$order-$(basename "$module" .xz)"
done
(cd early && find . | ./busybox cpio -o -H newc) > /boot/initramfs
echo "$release" > /boot/release
