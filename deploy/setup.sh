#!/bin/sh
# Gives the Makefile what pip cannot: `setup.sh venv` makes .venv, and `redis` or `wrk` puts that on PATH.
set -eu

has() { command -v "$1" >/dev/null; }
fail() { echo "$1" >&2; exit 1; }

sudo=
[ "$(id -u)" = 0 ] || sudo="sudo "

apt_install() {
    echo "$1 is missing. Installing it with: ${sudo}apt-get install $2"
    # One broken third-party source fails the update, though the install may well work.
    $sudo apt-get update -qq || true
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$2"
}

venv() {
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
        if ! "$python" -c 'import ensurepip' 2>/dev/null && has apt-get; then
            apt_install "Python's venv module" "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
        fi
        echo "Making .venv with $("$python" --version)."
        exec "$python" -m venv .venv
    done
    fail "Whicharm needs Python 3.11 or later. Install it, or name it: make run PYTHON=/path/to/python"
}

redis() {
    if has valkey-server || has redis-server; then
        return
    elif has apt-get; then
        apt_install Redis redis-server
    elif has dnf; then
        # Fedora has Valkey in place of Redis, and older Red Hat releases have only Redis.
        echo "Redis is missing. Installing it with: ${sudo}dnf install valkey"
        $sudo dnf install --assumeyes --quiet valkey || $sudo dnf install --assumeyes --quiet redis
    elif has brew; then
        echo "Redis is missing. Installing it with: brew install redis"
        brew install redis
    else
        fail "Redis is missing. Install your system's valkey or redis package (7.0 or later), and try again."
    fi
}

wrk() {
    if env wrk --version 2>&1 | grep -q Copyright; then
        return
    elif has apt-get; then
        apt_install wrk wrk
    else
        fail "wrk is missing. Install it, and try again."
    fi
}

"$1"
