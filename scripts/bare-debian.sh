#!/bin/sh
# Print the folder of a bare Debian with Python, on which the tests build the image. Made once; needs root.
set -eu
cd "$(dirname "$0")/.."

folder=$PWD/.cache/bookworm-with-headers
if [ ! -d "$folder" ]; then
    mkdir -p .cache
    rm -rf --one-file-system "$folder.draft"
    debootstrap --variant=minbase --include=ca-certificates,python3,python3-dev,python3-venv \
        bookworm "$folder.draft" >&2
    mv "$folder.draft" "$folder"
fi
echo "$folder"
