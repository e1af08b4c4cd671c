"""Signing in. The cookie holds a digest of the key, so it is worth nothing once that key is gone."""

import hmac
import re
import secrets
from datetime import timedelta

from flask import Blueprint, Flask, Request, g, redirect, render_template, request, session, url_for
from flask.sessions import SecureCookieSessionInterface
from flask.typing import ResponseReturnValue

from whicharm.model.ids import Signer
from whicharm.problems import Problem
from whicharm.web.auth import AnyRole, Keys
from whicharm.web.services import Services

_OWN_PAGE = re.compile(r"/(experiments/[\w.-]+)?", re.ASCII)


class _Cookies(SecureCookieSessionInterface):
    def get_cookie_secure(self, app: Flask) -> bool:
        # Trusting this header is safe: it can only make the cookie stricter.
        return request.is_secure or request.headers.get("X-Forwarded-Proto") == "https"


def configure(app: Flask, signer: Signer) -> None:
    app.session_interface = _Cookies()
    app.secret_key = signer.derive(b"cookie")
    app.config.update(
        # Cookies ignore ports, so two services on one host need two names.
        SESSION_COOKIE_NAME=f"whicharm-{signer.derive(b'name').hex()[:8]}",
        SESSION_COOKIE_SAMESITE="Lax",
        PERMANENT_SESSION_LIFETIME=timedelta(days=7),
    )


def role(app: Flask, keys: Keys, cookies: str) -> AnyRole | None:
    """Returns the role that a Cookie header is signed in with. It needs no Flask request context."""
    opened = app.session_interface.open_session(app, Request({"HTTP_COOKIE": cookies}))
    key = _key_with(keys, opened.get("proof", "")) if opened else None
    return keys.role(f"Bearer {key}") if key else None


def guard(services: Services) -> ResponseReturnValue | None:
    key = _key_with(services.keys, session.get("proof", ""))
    if key is None:
        next_path = None if request.path == "/" else request.path
        return redirect(url_for("dashboard.sessions.sign_in", next=next_path), 303)
    g.caller = services.keys.authorise(f"Bearer {key}", "viewer")
    _check_csrf_token()
    services.require_database()
    return None


def blueprint(services: Services) -> Blueprint:
    pages = Blueprint("sessions", __name__)
    pages.before_request(_check_csrf_token)

    @pages.route("/sign-in", methods=["GET", "POST"])
    def sign_in() -> ResponseReturnValue:
        session.setdefault("csrf", secrets.token_hex(16))
        if request.method != "POST":
            return render_template("sign_in.html")
        proof = _proof(request.form.get("key", "").strip())
        if _key_with(services.keys, proof) is None:
            error = Problem(403, "forbidden", "That is not an admin or viewer key of this service.", "key")
            return render_template("sign_in.html", error=error), error.status
        session.update(proof=proof, csrf=secrets.token_hex(16))
        wanted = request.args.get("next", "")
        return redirect(wanted if _OWN_PAGE.fullmatch(wanted) else "/", 303)

    @pages.post("/sign-out")
    def sign_out() -> ResponseReturnValue:
        session.clear()
        return redirect(url_for(".sign_in"), 303)

    return pages


def _proof(key: str) -> str:
    """Returns a key's digest for the cookie: not its fingerprint, which SQL holds with the cookie secret."""
    return hmac.new(key.encode(), b"dashboard", "sha256").hexdigest()


def _key_with(keys: Keys, proof: str) -> str | None:
    return next((key for key in (*keys.admin, *keys.viewer) if hmac.compare_digest(_proof(key), proof)), None)


def _check_csrf_token() -> None:
    if request.method == "POST":
        expected, given = session.get("csrf", ""), request.form.get("csrf", "")
        if not expected or not hmac.compare_digest(expected.encode(), given.encode()):
            detail = "This form is out of date, or came from another site. Reload the page."
            raise Problem(403, "stale_form", detail)
