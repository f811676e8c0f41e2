"""A pytest plugin: tests skip for want of a package, except under `--no-skips`, where they fail."""

import importlib.util

import pytest


def needing(package, *values):
    """A parameter of a test that needs a package."""
    return pytest.param(*values, marks=pytest.mark.needs(package=package))


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail any test that would be skipped, unless it is marked needs_hardware",
    )


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not importlib.util.find_spec(package := mark.kwargs["package"]):
            pytest.skip(f"needs {package}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("needs_hardware") else _judged(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, under --no-skips"
    return report
