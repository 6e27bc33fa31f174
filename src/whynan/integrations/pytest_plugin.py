"""`pytest --whynan`: each test runs in a `watch` block, and fails with the report."""

from __future__ import annotations

from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--whynan", action="store_true", help="fail a test at its first NaN or Inf fault, and explain it")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_whynan: a test that goes NaN on purpose, which --whynan leaves unwatched")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if not item.config.getoption("--whynan") or item.get_closest_marker("no_whynan"):
        return (yield)
    import whynan

    try:
        with whynan.watch():
            return (yield)
    except whynan.Fault as fault:
        raise pytest.fail.Exception(f"whynan: {fault}", pytrace=False) from None
