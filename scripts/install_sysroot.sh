#!/usr/bin/env bash
# Unpacks Debian's arm64 libraries into build/sysroot. apt works on lists of its own there, so the
# system's packages and architectures stay as they are.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(libcurl4-openssl-dev libfmt-dev libhwy-dev libisal-dev liblz4-dev libpugixml-dev
          libssl-dev libzstd-dev nlohmann-json3-dev libcli11-dev libgmock-dev libgtest-dev
          librapidcheck-dev libstdc++-12-dev)
root=$PWD/build/sysroot
[[ -f $root/installed.txt && $(<"$root/installed.txt") == "${packages[*]}" ]] && exit 0

echo "Unpacking into build/sysroot, for arm64: ${packages[*]}" >&2
rm -rf "$root"
state=$root/apt
mkdir -p "$state"/{lists,archives}/partial "$state/sources.list.d"
touch "$state/status"
scripts/debian_sources.sh | while read -r address suite; do
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $address $suite main"
done >"$state/sources.list"

apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
     -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
     -o Dir::Etc::sourcelist="$state/sources.list" -o Dir::Etc::sourceparts="$state/sources.list.d"
     -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none)
"${apt[@]}" --error-on=any update
"${apt[@]}" install --download-only --no-install-recommends -y "${packages[@]}"
for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
rm -rf "$state"

# An absolute link would lead out of the sysroot.
find "$root" -type l -lname '/*' | while read -r link; do
  ln -sfnr "$root$(readlink "$link")" "$link"
done
echo "${packages[*]}" >"$root/installed.txt"
