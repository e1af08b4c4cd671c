"""The manual's pages and examples, for tests that run them."""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.servers import WHICHARM, environment

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Returns each fenced block of the page, as (language, text)."""
    return _BLOCK.findall((ROOT / page).read_text())


def code_blocks(page, language):
    return [text for own, text in blocks(page) if own == language]


def follow(server, page, first_block=0):
    """Runs the page's `sh` blocks in one shell and an empty folder, after the first guide's set-up.

    Returns what they print, which must hold each of the page's `text` blocks.
    """
    script = [code_blocks("docs/guides/first-test.md", "sh")[0], *code_blocks(page, "sh")[first_block:]]
    script = "".join(script).replace("http://127.0.0.1:8000", server.url).replace(". .venv/bin/activate", "")
    env = environment({"WHICHARM_DATA_DIR": str(server.data_dir)})
    env["PATH"] = f"{Path(WHICHARM).parent}:{env['PATH']}"
    with TemporaryDirectory() as folder:
        result = subprocess.run(
            ["sh", "-ec", f"exec 2>&1\n{script}"],
            env=env,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=180,
        )
    assert result.returncode == 0, result.stdout
    for shown in code_blocks(page, "text"):
        assert is_in(shown, result.stdout), f"{shown}\nis not in\n{result.stdout}"
    return result.stdout


def is_in(shown, printed):
    """Returns whether `printed` has the lines of `shown` in order, spaces apart. … stands for any text."""
    rest = "".join(printed.split())
    for piece in re.split("[…\n]", shown):
        if piece := "".join(piece.split()):
            _, found, rest = rest.partition(piece)
            if not found:
                return False
    return True
