#!/usr/bin/env bash
# Prints the address and the suite of each of Debian's own sources that apt uses here, one a line,
# with the release itself first.
set -euo pipefail

sources() {
  apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Origin: Debian' 'Identifier: Packages' \
    'Component: main' | awk '!seen[$2]++ && $2 !~ /backports/' | sort -k2
}

found=$(sources)
if [[ -z $found ]]; then
  echo "apt knows no Debian mirror here. This needs Debian, after apt-get update." >&2
  exit 1
fi
echo "$found"
