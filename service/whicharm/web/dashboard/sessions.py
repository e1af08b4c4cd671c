"""Dashboard sign-in. The cookie holds a digest of the API key, so revoking the key ends its sessions."""

import hmac
import re
import secrets
from datetime import timedelta
from typing import Literal

from flask import Blueprint, Flask, Request, g, redirect, render_template, request, session, url_for
from flask.sessions import SecureCookieSessionInterface
from flask.typing import ResponseReturnValue

from whicharm.model.access import AnyRole
from whicharm.model.ids import Signer
from whicharm.model.named_keys import cookie_proof
from whicharm.problems import Problem
from whicharm.web.api import scoping
from whicharm.web.callers import Callers
from whicharm.web.messages import MAX_FORM_BYTES
from whicharm.web.services import Services

_OWN_PAGE = re.compile(
    r"/(new(/[a-z]+)?|changes|keys|experiments/[\w.-]+(/(?!history)[a-z]+)?)?(\?[\w%+.=&*~-]*)?",
    re.ASCII,
)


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


def role(app: Flask, callers: Callers, cookies: str) -> AnyRole | None:
    """Returns the role of the session in a Cookie header, or None. Works outside a Flask request."""
    opened = app.session_interface.open_session(app, Request({"HTTP_COOKIE": cookies}))
    caller = callers.with_cookie(opened.get("proof", "")) if opened else None
    return caller and caller.role


def guard(services: Services, needs: Literal["viewer", "admin"] = "viewer") -> ResponseReturnValue | None:
    """Checks sign-in, scope, role, a POST's CSRF token, and that SQL is up. Redirects a signed-out GET."""
    caller = services.callers.with_cookie(session.get("proof", ""))
    if caller is None and request.method == "POST":
        detail = (
            "Your sign-in has ended, so nothing was changed. Sign in, then go back and send the form again."
        )
        raise Problem(403, "signed_out", detail)
    if caller is None:
        wanted = request.full_path.removesuffix("?")
        return redirect(url_for("dashboard.sessions.sign_in", next=None if wanted == "/" else wanted), 303)
    scoping.admit(caller)
    if g.caller.role == "admin":
        request.max_content_length = request.max_form_memory_size = MAX_FORM_BYTES
    if request.method == "POST":
        _check_csrf_token()
    if needs == "admin" and g.caller.role != "admin":
        raise Problem(403, "forbidden", "A viewer key can change nothing. Sign in with an admin key.")
    services.require_database()
    return None


def blueprint(services: Services) -> Blueprint:
    pages = Blueprint("sessions", __name__)

    @pages.route("/sign-in", methods=["GET", "POST"])
    def sign_in() -> ResponseReturnValue:
        session.setdefault("csrf", secrets.token_hex(16))
        if request.method != "POST":
            return render_template("sign_in.html")
        proof = cookie_proof(request.form.get("key", "").strip())
        if services.callers.with_cookie(proof) is None:
            return _ask_again("That is not an admin or viewer key of this service.")
        # If another tab has signed in with this key, there is nothing left to do.
        if session.get("proof") != proof:
            if not _has_csrf_token():
                return _ask_again("This page was out of date. Enter the key again.")
            session.update(proof=proof, csrf=secrets.token_hex(16))
        wanted = request.args.get("next", "")
        return redirect(wanted if _OWN_PAGE.fullmatch(wanted) else "/", 303)

    @pages.get("/session")
    def describe() -> ResponseReturnValue:
        """Tells a page's script whether it is still signed in, and the CSRF token, before it sends a form."""
        is_signed_in = services.callers.with_cookie(session.get("proof", "")) is not None
        return {"signed_in": is_signed_in, "csrf": session.setdefault("csrf", secrets.token_hex(16))}

    @pages.post("/sign-out")
    def sign_out() -> ResponseReturnValue:
        if "proof" in session:
            _check_csrf_token()
            session.clear()
        return redirect(url_for(".sign_in"), 303)

    return pages


def _ask_again(error: str) -> ResponseReturnValue:
    return render_template("sign_in.html", error=error), 403


def _has_csrf_token() -> bool:
    expected, given = session.get("csrf", ""), request.form.get("csrf", "")
    return bool(expected) and hmac.compare_digest(expected.encode(), given.encode())


def _check_csrf_token() -> None:
    if not _has_csrf_token():
        detail = "This form is out of date, or came from another site, so nothing was changed. Open it again."
        raise Problem(403, "stale_form", detail)
