#!/usr/bin/env bash
# Fails if a library needs anything from torch beyond its stable C interface.
set -euo pipefail
for library in "$@"; do
  undefined=$(nm -D --undefined-only --demangle "$library")
  if grep -E '\b(at|c10|torch|caffe2)::|Sleef|\b_?Py[A-Z]' <<< "$undefined"; then
    echo "$library needs the unstable symbols above" >&2
    exit 1
  fi
  echo "$library: $(grep -c 'torch_' <<< "$undefined") torch symbols, all stable"
done
