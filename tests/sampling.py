"""The plugin behind `--sample OFFSET`, which leaves out `slow` tests and runs a part of each sweep."""

import collections

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="OFFSET", help="leave out slow tests, and sample sweeps from OFFSET")


def sample(cases, every, offset):
    """Never none. Any `every` offsets in a row give all the cases between them."""
    return cases if offset is None else cases[offset % min(every, len(cases)) :: every]


@pytest.fixture
def sampled(pytestconfig):
    """For a sweep inside a test: `for case in sampled(cases, every)`."""
    return lambda cases, every: sample(cases, every, pytestconfig.option.sample)


@pytest.hookimpl(trylast=True)  # after -k and -m, so that it samples what they have chosen
def pytest_collection_modifyitems(config, items):
    if config.option.sample is None:
        return
    tests, kept = collections.defaultdict(list), set()
    for item in items:
        if not item.get_closest_marker("slow"):
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        sweep = cases[0].get_closest_marker("sweep")
        kept.update(sample(cases, sweep.args[0] if sweep else 1, config.option.sample))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    if (offset := config.option.sample) is not None:
        terminalreporter.write_line(f"Sweeps were sampled at offset {offset}. To repeat: make test OFFSET={offset}")
