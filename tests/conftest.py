"""With --no-skips a skip is a failure, so that a missing engine cannot pass for a tested one."""

import gc

import pytest

from tests.support.compiled import share_compiled_routes

pytest_plugins = ["tests.support.fixtures"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that would be skipped")


def pytest_configure():
    share_compiled_routes()


def pytest_collection_finish():
    """Spares the garbage collector the imported modules, which took it a sixth of the tests' time."""
    gc.freeze()
    gc.set_threshold(20_000)


def _refuse_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (refused by --no-skips)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)
