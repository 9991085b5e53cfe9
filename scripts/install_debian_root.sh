#!/usr/bin/env bash
# Makes build/debian-root: a minimal Debian with Python and the CA certificates, and with no compiler,
# development package or libcurl.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=ca-certificates,python3,python3-venv
root=build/debian-root
[[ -f $root/installed.txt && $(<$root/installed.txt) == "$packages" ]] && exit 0

if ((EUID != 0)); then
  echo "debootstrap needs root, through sudo, which may ask for your password." >&2
  exec sudo scripts/install_debian_root.sh
fi

read -r mirror suite < <(scripts/debian_sources.sh)
# debootstrap does not read apt's settings.
eval "$(apt-config shell apt_proxy Acquire::http::Proxy)"
[[ -z ${apt_proxy:-} ]] || export http_proxy=$apt_proxy

echo "Installing Debian $suite into $root, with debootstrap." >&2
rm -rf --one-file-system $root
# What it mounts then goes with it, even if it is interrupted.
unshare --mount debootstrap --variant=minbase --include=$packages "$suite" $root "$mirror" >/dev/null
rm -rf --one-file-system $root/var/cache/apt/archives/*.deb $root/dev/*
echo $packages >$root/installed.txt
# So that the tests can read all of it, and `make clean` can remove it.
chown -Rh --reference=build $root
