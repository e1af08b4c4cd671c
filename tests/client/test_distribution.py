"""`whicharm-client` beside `whicharm`."""

import subprocess
import sys
import tomllib
from zipfile import ZipFile

import whicharm
from tests.support.docs import ROOT


def wheel(source, folder):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=source, check=True)
    return next(folder.glob("*.whl"))


def test_the_two_wheels_share_no_file_so_that_either_can_be_uninstalled(tmp_path):
    with (
        ZipFile(wheel(ROOT, tmp_path / "service")) as service,
        ZipFile(wheel(ROOT / "client", tmp_path / "client")) as client,
    ):
        assert not set(service.namelist()) & set(client.namelist())
        assert {
            name.removeprefix("whicharm_client/"): client.read(name)
            for name in client.namelist()
            if name.startswith("whicharm_client/")
        } == {
            name.removeprefix("whicharm/client/"): service.read(name)
            for name in service.namelist()
            if name.startswith("whicharm/client/")
        }


def test_the_client_has_the_same_names_and_loads_nothing_of_the_service(tmp_path):
    code = "import sys, whicharm_client as c; assert 'whicharm' not in sys.modules; print(*c.__all__)"
    env = {"PYTHONPATH": str(wheel(ROOT / "client", tmp_path))}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == whicharm.__all__
    )


def test_the_two_projects_agree_on_the_version_and_on_their_libraries():
    service, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert client["version"] == service["version"]
    assert set(client["dependencies"]) < set(service["dependencies"])
