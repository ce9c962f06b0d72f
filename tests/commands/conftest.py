"""Fixtures for the tests that run every command."""

import random

import pytest

from helpers.cli_harness import Workspace


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """The inputs of all commands, in a directory whose name has non-ASCII, glob and shell characters."""
    return Workspace(tmp_path_factory.mktemp("commands") / "étude [1] 事故, 50% 'done'")


@pytest.fixture
def sample_cases(request):
    """Return a function that selects `count` of a test's cases with a fixed seed, or all of them with --thorough."""

    def select_cases(cases, count):
        cases, is_thorough = list(cases), request.config.getoption("thorough")
        return cases if is_thorough else random.Random(request.node.name).sample(cases, min(count, len(cases)))

    return select_cases
