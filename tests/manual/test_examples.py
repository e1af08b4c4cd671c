"""The manual's shell examples, run as they are written. Each other example has a test that reads it."""

import pytest

from tests.support.docs import PAGES, ROOT, blocks, code_blocks, follow, is_in
from tests.support.servers import serve

TESTS = [path.read_text() for path in (ROOT / "tests").rglob("test_*.py")]


def has_own_test(page, language):
    """Returns whether a test file names the page, and reads or follows blocks of that language."""
    uses = [f', "{language}")'] + ["follow("] * (language == "sh")
    return any(f'"{page}"' in text and any(use in text for use in uses) for text in TESTS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("manual")) as running:
        yield running


@pytest.mark.parametrize(
    "page", [each for each in PAGES if code_blocks(each, "sh") and not has_own_test(each, "sh")]
)
def test_a_pages_commands_work_and_print_what_it_shows(server, page):
    assert follow(server, page)


@pytest.mark.parametrize("page", PAGES)
def test_no_example_goes_unrun(page):
    # `text` is what the commands print. `console` needs what a test lacks: root, a cluster or a registry.
    languages = {language for language, _ in blocks(page)} - {"sh", "text", "console"}
    assert [language for language in languages if not has_own_test(page, language)] == []
    assert code_blocks(page, "sh") or not code_blocks(page, "text")


def test_output_is_matched_in_order():
    assert is_in('{"a": …,\n "b": 2}', '{"a":1,"b":2}')
    assert not is_in('"b" … "a"', '{"a":1,"b":2}')
