"""The files in deploy/ pass on every setting, and leave time for an orderly stop."""

import re

from tests.support.docs import ROOT
from whicharm.runtime.node import web_server, writer
from whicharm.runtime.settings import load

VARIABLE = r"WHICHARM_[A-Z_]*[A-Z]\b"
SETTINGS = {
    name for path in (ROOT / "service").rglob("*.py") for name in re.findall(VARIABLE, path.read_text())
}
COMPOSE, KUBERNETES, SYSTEMD = (
    (ROOT / "deploy" / name).read_text()
    for name in ("compose.yaml", "kubernetes/whicharm.yaml", "whicharm.service")
)


def number_after(words, text):
    return int(re.search(rf"{re.escape(words)}(\d+)", text)[1])


def test_compose_passes_on_every_setting_that_it_and_the_image_do_not_fix():
    in_image = re.findall(f"({VARIABLE})=", (ROOT / "Dockerfile").read_text())
    own_stores, for_commands = ["WHICHARM_REDIS_URL", "WHICHARM_DATABASE_URL"], ["WHICHARM_KEY"]
    passed_on = re.findall(rf"^ +({VARIABLE}): \$\{{\1:[-?]", COMPOSE, re.MULTILINE)
    assert set(passed_on) == SETTINGS - {*in_image, *own_stores, *for_commands}
    assert load(dict.fromkeys(passed_on, "")) == load({})


def test_kubernetes_and_systemd_pass_on_a_whole_file_of_settings():
    assert re.search(r"envFrom:\s+- secretRef: \{name: whicharm\}", KUBERNETES)
    assert "\nEnvironmentFile=-/etc/whicharm.env\n" in SYSTEMD


def test_each_waits_for_an_orderly_stop():
    common = load({}), "", None
    needed = web_server(*common, None, 0, 1).stop_seconds + writer(*common).stop_seconds
    assert number_after("stop_grace_period: ", COMPOSE) > needed
    assert number_after("TimeoutStopSec=", SYSTEMD) > needed
    leaving = number_after('[sleep, "', KUBERNETES)
    assert number_after("terminationGracePeriodSeconds: ", KUBERNETES) > leaving + needed
