"""What the service is measured against. Both run on gunicorn's gthread worker."""

import os
import sqlite3
import threading
import time
import uuid

import numpy as np
from flask import Flask, jsonify, request
from redis import Redis

VARIANTS = ("a", "b", "c", "d")


def empty():
    app = Flask(__name__)
    app.post("/choose")(lambda: jsonify(request.get_json()))
    return app


def obvious():
    app, redis, local = Flask(__name__), Redis.from_url(os.environ["BASELINE_REDIS"]), threading.local()

    @app.post("/choose")
    def choose():
        if not hasattr(local, "database"):
            local.rng = np.random.default_rng()
            local.database = sqlite3.connect(os.environ["BASELINE_SQLITE"], timeout=30, isolation_level=None)
        body = request.get_json()
        counts = redis.hgetall(body["experiment"])
        trials, wins = (
            np.array([int(counts.get(f"{kind}:{each}".encode(), 0)) for each in VARIANTS]) for kind in "ns"
        )
        variant = VARIANTS[local.rng.beta(wins + 1, trials - wins + 1).argmax()]
        redis.hincrby(body["experiment"], f"n:{variant}")
        decision_id = uuid.uuid4().hex
        local.database.execute(
            "INSERT INTO trials VALUES (?, ?, ?, ?)", (decision_id, body["user_id"], variant, time.time())
        )
        return jsonify(decision_id=decision_id, variant=variant)

    return app
