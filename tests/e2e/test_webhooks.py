import os
import signal

from tests.support.engines import free_port
from tests.support.receivers import SECRET, Hook
from tests.support.servers import descendants, refusal, serve, wait_for


def test_a_verdicts_webhook_outlives_the_node_under_one_id_and_a_dead_receiver_delays_no_other(tmp_path):
    with Hook() as hanging, Hook() as healthy:
        urls = f"http://127.0.0.1:{free_port()}/dead, {hanging.url},{healthy.url}"
        env = {"WHICHARM_WEBHOOK_URLS": urls, "WHICHARM_WEBHOOK_SECRET": SECRET}
        hanging.answering.clear()
        with serve(tmp_path, 1, env) as server:
            definition = {"name": "test", "variants": ["a", "b"], "policy": "uniform", "window_seconds": 2}
            server.post("/admin/experiments", definition)
            decisions = server.post("/choose/batch", {"requests": [{"experiment": "test"}] * 400})["results"]
            best = [{"decision_id": each["decision_id"]} for each in decisions if each["variant"] == "b"]
            server.post("/reward/batch", {"requests": best})
            wait_for(lambda: hanging.requests and healthy.requests)
            for pid in [server.process.pid, *descendants(server.process.pid)]:
                os.kill(pid, signal.SIGKILL)
        (first,) = hanging.messages()
        hanging.answering.set()
        with serve(tmp_path, 1, env) as server:
            wait_for(lambda: len(hanging.requests) > 1)
            assert "secret-path" not in server.log.read_text()
        assert hanging.messages() == [first, first]
        assert healthy.messages()[0] == first
        assert (first["data"]["action"], first["data"]["variant"]) == ("ship", "b")


def test_urls_need_a_good_secret(tmp_path):
    url = {"WHICHARM_WEBHOOK_URLS": "http://127.0.0.1:9/secret-path"}
    for env, complaint in (
        (url, "WHICHARM_WEBHOOK_SECRET is required"),
        (url | {"WHICHARM_WEBHOOK_SECRET": "whsec_not base64"}, "WHICHARM_WEBHOOK_SECRET must be"),
        ({"WHICHARM_WEBHOOK_URLS": "secret-path", "WHICHARM_WEBHOOK_SECRET": SECRET}, "must list URLs"),
    ):
        said = refusal(tmp_path, env=env)
        assert complaint in said and "secret-path" not in said
