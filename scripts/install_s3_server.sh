#!/usr/bin/env bash
# Provides the S3 server that the tests start: MinIO in build/minio, unless there is one already.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/build/minio
if [[ -n ${PULSE_MINIO:-} || -x $prefix/bin/minio ]] || command -v minio >/dev/null; then
  exit 0
fi

for tool in micromamba mamba conda; do
  command -v $tool >/dev/null || continue
  echo "Installing MinIO from conda-forge into build/minio, with $tool." >&2
  rm -rf "$prefix"
  $tool create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge minio-server &&
    exit 0
  echo "$tool could not install MinIO." >&2
done

if [[ ${CI:-} == true ]]; then
  echo "With CI=true the tests need MinIO: install micromamba or conda, or set PULSE_MINIO." >&2
  exit 1
fi
echo "MinIO needs micromamba or conda, so moto's server stands in, and a few S3 tests skip." >&2
scripts/install_python.sh moto
