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
    url=${note#* }
    "$whicharm" drive "$(dirname "$0")/demo.csv" --window 2 --decisions 1000000 --per-second 300 --url "$url" >/dev/null 2>&1 &
    # Only for someone at a terminal, and only if the keys are the data folder's own.
    if [ -t 1 ] && key=$("$whicharm" keys --role viewer 2>/dev/null); then
        echo "Opening the dashboard: $url/sign-in#key=$key"
        { xdg-open "$url/sign-in#key=$key" || open "$url/sign-in#key=$key"; } >/dev/null 2>&1 &
    fi
    echo "Made-up visitors are coming to a checkout and to four headlines. Open the checkout, and watch for a minute."
    "$(dirname "$whicharm")/python" "$(dirname "$0")/demo.py" "$url" 2>/dev/null
) &
exec "$whicharm" serve "$@"
