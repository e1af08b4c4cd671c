"""The webhooks page: its secret is accepted, its message is the one sent, and its code verifies that."""

import json
import subprocess
from types import SimpleNamespace

from tests.support.docs import code_blocks
from tests.support.receivers import Hook
from tests.support.servers import serve, wait_for


def test_the_message_shown_is_sent_and_verified(tmp_path):
    (exports,) = code_blocks("docs/reference/webhooks.md", "sh")
    (shown,) = code_blocks("docs/reference/webhooks.md", "json")
    (verify,) = code_blocks("docs/reference/webhooks.md", "python")
    secret = subprocess.check_output(
        ["sh", "-ec", f'{exports}printf %s "$WHICHARM_WEBHOOK_SECRET"'], text=True
    )
    with Hook() as hook:
        env = {"WHICHARM_WEBHOOK_URLS": hook.url, "WHICHARM_WEBHOOK_SECRET": secret}
        with serve(tmp_path, 1, env) as server:
            server.post("/admin/experiments", {"name": "checkout", "variants": ["old", "new"]})
            server.request("PATCH", "/admin/experiments/checkout", {"state": "paused"})
            _, headers, body = wait_for(lambda: hook.requests)[0]
    names = {"secret": secret, "request": SimpleNamespace(get_data=lambda: body, headers=headers)}
    exec(verify, names)
    assert names["message"] | {"timestamp": None} == json.loads(shown) | {"timestamp": None}
