#!/usr/bin/env bash
# Usage: install_s3_server.sh [seaweedfs]
# Provides an S3 server that the tests start, unless there is one already: MinIO in build/minio, or
# SeaweedFS, for the slow tests, in build/seaweedfs.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ${1:-} == seaweedfs ]]; then
  [[ -n ${PULSE_SEAWEEDFS:-} ]] || command -v weed >/dev/null ||
    scripts/install_conda.sh build/seaweedfs seaweedfs
  exit 0
fi

if [[ -n ${PULSE_MINIO:-} || -x build/minio/bin/minio ]] || command -v minio >/dev/null; then
  exit 0
fi
scripts/install_conda.sh build/minio minio-server && exit 0

if [[ ${CI:-} == true ]]; then
  echo "With CI=true the tests need MinIO: install micromamba or conda, or set PULSE_MINIO." >&2
  exit 1
fi
echo "Without MinIO, moto's server stands in, and a few S3 tests skip." >&2
scripts/install_python.sh moto
