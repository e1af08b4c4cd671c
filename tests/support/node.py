"""The npm packages that tests/e2e/node pins."""

import shutil
import subprocess
from pathlib import Path

import pytest

MODULES = Path(__file__).parents[1] / "e2e" / "node" / "node_modules"


def project(folder):
    """Makes the folder a project that has those packages, and returns a function that runs a tool in it."""
    if shutil.which("node") is None:
        pytest.skip("Node.js is not installed")
    if not MODULES.is_dir():
        pytest.skip("The npm packages are not installed: run `npm ci` in tests/e2e/node")
    (folder / "node_modules").symlink_to(MODULES)
    (folder / "package.json").write_text('{"type": "module"}')

    def run(tool, *arguments):
        program = tool if tool == "node" else MODULES / ".bin" / tool
        result = subprocess.run(
            [program, *arguments], cwd=folder, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
