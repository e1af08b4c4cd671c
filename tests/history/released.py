"""Loads the stores that tests/released/record.py recorded."""

import gzip
import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

RECORDS = sorted((Path(__file__).parents[1] / "released").glob("*.json.?z"))


def read_record(path):
    return json.loads({".gz": gzip, ".xz": lzma}[path.suffix].decompress(path.read_bytes()))


def run_script(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(script)
