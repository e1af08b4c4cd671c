"""Node projects for tests: with the packages that tests/e2e/node pins, or with the TypeScript client."""

import shutil
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import pytest

MODULES = Path(__file__).parents[1] / "e2e" / "node" / "node_modules"
CLIENT = Path(__file__).parents[2] / "client-js"
PACKED = CLIENT / "whicharm.tgz"


def project(folder):
    """Makes the folder a project that has those packages, and returns a function that runs a tool in it."""
    _require(MODULES)
    (folder / "node_modules").symlink_to(MODULES)
    return _runner(folder, MODULES)


def client_project(folder):
    """The same, with the packed client and the packages that client-js pins."""
    _require(PACKED)
    newest = max(path.stat().st_mtime for path in (CLIENT / "src").iterdir())
    assert PACKED.stat().st_mtime >= newest, "The client has changed: run `make client-js/whicharm.tgz`"
    modules = folder / "node_modules"
    with tarfile.open(PACKED) as packed:
        for member in packed:
            path = modules / member.name.replace("package", "whicharm", 1)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(packed.extractfile(member).read())
    for name in (".bin", "@openfeature", "@types", "react", "react-dom"):
        (modules / name).symlink_to(CLIENT / "node_modules" / name)
    return _runner(folder, modules)


def _require(path):
    if shutil.which("node") is None:
        pytest.skip("Node.js is not installed")
    if not path.exists():
        pytest.skip(f"{path.name} is missing, which `make test` makes")


def _runner(folder, modules):
    (folder / "package.json").write_text('{"type": "module"}')
    return partial(_run, folder, modules)


def _run(folder, modules, tool, *arguments):
    program = tool if tool == "node" else modules / ".bin" / tool
    result = subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
