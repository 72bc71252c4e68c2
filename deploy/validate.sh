#!/usr/bin/env bash
# Static checks of this folder. Needs hadolint, docker-compose, kubernetes-validate, shellcheck and systemd.
set -euo pipefail
cd "$(dirname "$0")"

hadolint Dockerfile
DATA=/data docker-compose --profile job config --quiet
kubernetes-validate --strict kubernetes.yaml
shellcheck ./*.sh

units=$(mktemp -d)
trap 'rm -rf "$units"' EXIT
cp bigfkc.timer "$units"
sed "s|/opt/bigfkc/bin/bigfkc|$(command -v bigfkc)|" bigfkc.service >"$units/bigfkc.service"
systemd-analyze verify "$units"/*
