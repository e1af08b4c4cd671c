#!/usr/bin/env bash
# demo.sh WHICHARM [SERVE OPTIONS]: serves until Ctrl-C, and drives visitors through the service once it is up.
set -eu
whicharm=$1
shift

previous=
for word; do
    case "$previous=$word" in
        --data-dir=*) export WHICHARM_DATA_DIR="$word" ;;
        *=--data-dir=*) export WHICHARM_DATA_DIR="${word#*=}" ;;
    esac
    previous=$word
done

# `serve` takes over this process's id, and notes it with its URL when ready. Waiting for that note, and not
# for the port, keeps the visitors away from any other service that has the port.
(
    trap - INT # A background job would otherwise ignore Ctrl-C.
    until note=$(grep -s "^$$ " "${WHICHARM_DATA_DIR:-whicharm-data}/serve.lock"); do
        kill -0 $$ 2>/dev/null || exit 0
        sleep 0.2
    done
    "$whicharm" drive --rates 0.04,0.06 --goal decide --decisions 40000 --url "${note#* }"
    echo "The service is still running. Ctrl-C stops it."
) &
exec "$whicharm" serve "$@"
