#!/bin/sh
# Installs the programs that tests and checks run, unless they are on PATH: those named, or all of them.
# conda-forge's go into .tools/; Debian's go into the system, and only for root.
# A program that stays missing gets advice, and is an error only where KVRELAY_REQUIRE_TOOLS is set, as in CI.
set -eu
cd "$(dirname "$0")/.."
prefix=$PWD/.tools
PATH=$prefix/bin:$PATH:/usr/sbin:/sbin

if [ $# -eq 0 ]; then
    set -- buf grpcurl etcd docker-compose kubectl chromium node npm
    [ "$(uname)" != Linux ] || set -- "$@" kube-apiserver ip curl systemd-analyze
fi

# Sets `conda` and `debian` to the packages of the programs that are missing, and `missing` to their names.
survey() {
    conda='' debian='' missing=''
    for name; do
        if command -v "$name" >/dev/null; then continue; fi
        case $name in
            buf) conda="$conda buf>=1.32" ;;
            grpcurl | etcd | docker-compose) conda="$conda $name" ;;
            kube-apiserver) conda="$conda kubernetes-server" ;;
            kubectl) conda="$conda kubernetes-client" ;;
            node | npm) conda="$conda nodejs>=20" ;;
            chromium | curl) debian="$debian $name" ;;
            systemd-analyze) debian="$debian systemd" ;;
            ip) debian="$debian iproute2" ;;
            *) echo "$0 does not know the program '$name'." >&2; exit 2 ;;
        esac
        missing="$missing $name"
    done
}

quietly() {
    output=$("$@" 2>&1) || { printf '%s\n' "$output" >&2; return 1; }
}

survey "$@"
if [ -n "$conda" ] && command -v micromamba >/dev/null; then
    echo "Installing into .tools/:$conda"
    if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
    # shellcheck disable=SC2086
    quietly micromamba $verb --yes --prefix "$prefix" --override-channels --channel conda-forge $conda || true
fi
if [ -n "$debian" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing with apt-get:$debian"
    export DEBIAN_FRONTEND=noninteractive
    quietly apt-get update || true
    # shellcheck disable=SC2086
    quietly apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=300 $debian || true
fi

survey "$@"
[ -n "$missing" ] || exit 0
{
    echo "Not installed:$missing."
    if [ -n "$conda" ] && ! command -v micromamba >/dev/null; then
        echo "  Install micromamba (https://mamba.readthedocs.io) and run this again, or put the programs on PATH."
    elif [ -n "$conda" ]; then
        echo "  micromamba could not install$conda: put the programs on PATH."
    fi
    [ -z "$debian" ] || echo "  On Debian: sudo apt-get install$debian"
} >&2
[ -z "${KVRELAY_REQUIRE_TOOLS:-}" ] || exit 1
echo "  The tests and checks that need them will be skipped." >&2
