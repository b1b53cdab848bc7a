#!/usr/bin/env bash
# Builds the Dockerfile and checks the container, with no Docker engine and no image registry.
# Needs root, buildah, debootstrap and about 25 GB. Arguments go to `buildah build`.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
buildah() { command buildah --root "$work/storage" --runroot "$work/run" "$@"; }
clean_up() {
    if [ -s "$work/pid/server" ]; then kill "$(cat "$work/pid/server")" || true; fi
    wait
    rm -rf "$work"
}
trap clean_up EXIT
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')

debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates trixie \
    "$work/base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} > /dev/null
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/base" /
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
buildah commit --quiet --rm "$base" localhost/python-slim

certificates=/etc/ssl/certs/ca-certificates.crt
printf '[global]\ncert = %s\n' "$certificates" > "$work/pip.conf"
buildah build --format docker --tag mixserve --build-arg BASE_IMAGE=localhost/python-slim \
    --volume "$certificates:$certificates:ro" --volume "$work/pip.conf:/etc/pip.conf:ro" "$@" .

container=$(buildah from localhost/mixserve)
# As under `docker run --read-only`: the places where the server might write are read-only.
mkdir "$work/empty"
mkdir --mode 777 "$work/pid"
inside() {
    local mounts=()
    for place in /cache /tmp /var/tmp; do mounts+=(--volume "$work/empty:$place:ro"); done
    buildah run "${mounts[@]}" --volume "$work/pid:/mnt" "$container" -- "$@"
}
test "$(inside id -u)" = 10001
inside python3 -c 'import torch; assert torch.version.cuda; print(torch.__version__)'
# Under chroot isolation the container shares our process ids, so the server can leave its own.
# shellcheck disable=SC2016
inside sh -c 'echo $$ > /mnt/server && exec "$@"' sh \
    mixserve serve --host 127.0.0.1 --workers 2 --port "$port" &
curl --fail --silent --retry 90 --retry-delay 1 --retry-connrefused "127.0.0.1:$port/health"
curl --fail --silent --form file=@docs/chelsea.png "127.0.0.1:$port/predict" | grep '"label":"cat"'
curl --fail --silent "127.0.0.1:$port/model-info" | grep -Eo '"backend":"(onnxruntime|cuda-graph)"'
buildah inspect --type image mixserve | python3 -c '
import json, sys
print(*json.load(sys.stdin)["Docker"]["config"]["Healthcheck"]["Test"][1:], sep="\n")
' | { mapfile -t healthcheck; inside env MIXSERVE_PORT="$port" "${healthcheck[@]}"; }
echo "The image works."
