#!/usr/bin/env bash
# Fail if installing npu_serving would need a compiler, on any host that we support.
set -euo pipefail
cd "$(dirname "$0")/.."

resolve() {
    .venv/bin/uv pip compile pyproject.toml --quiet --no-header --no-annotate \
        --python-platform "$1-manylinux_2_28" --python-version "$2" "${@:3}"
}

# pip takes the newest release even where it has no wheel, so that older wheels exist is not enough.
check() {
    local newest wheels
    newest=$(resolve "$@")
    wheels=$(resolve "$@" --only-binary :all:)
    diff --unified=0 --label "$*: newest" --label "wheels" <(echo "$newest") <(echo "$wheels")
    echo "wheels only: $*"
}

checks=()
for arch in aarch64 x86_64; do
    for python in 3.10 3.11 3.12; do
        check $arch $python &
        checks+=($!)
        check $arch $python --extra=llm --extra=readers &
        checks+=($!)
    done
done
status=0
for pid in "${checks[@]}"; do wait "$pid" || status=1; done
exit $status
