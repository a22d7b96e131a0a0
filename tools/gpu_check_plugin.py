"""pytest as gpu_check.py runs it: a skip fails, so does an empty run, and failures show at once.

Each test is shown with its time. The one thing excused is the lack of another framework. What needs
it is left out, and named.
"""

import re
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

OTHER_FRAMEWORKS = {"accelerate", "cupy", "jax", "nncf", "paddle", "sklearn", "tensorboard"}
# The framework that each module or test lacks.
LEFT_OUT = pytest.StashKey[dict[str, str]]()


def absent_framework(error: BaseException | None) -> str | None:
    """The one whose import, plain or by `importorskip`, raised this."""
    name = None
    if isinstance(error, ModuleNotFoundError):
        name = error.name
    elif isinstance(error, pytest.skip.Exception):
        match = re.search(r"could not import .*No module named '(\w+)'", str(error))
        name = match[1] if match else None
    return name if name in OTHER_FRAMEWORKS else None


class Module(pytest.Module):
    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        try:
            return super().collect()
        except (self.CollectError, pytest.skip.Exception) as error:
            framework = absent_framework(error) or absent_framework(error.__cause__)
            if framework is None:
                raise
            self.config.stash[LEFT_OUT][self.nodeid] = framework
            return []


class Rules:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.passed = 0
        self.seconds = 0.0  # Of the current test, with its set-up.
        self.is_success = False

    @property
    def terminal(self) -> Any:
        return self.config.pluginmanager.get_plugin("terminalreporter")

    def say(self, text: str) -> None:
        self.terminal.write_line(text)
        self.terminal.flush()

    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> Module:
        return Module.from_parent(parent, path=module_path)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        part, count = map(int, self.config.getoption("part").split("/"))
        others = [item for index, item in enumerate(items) if index % count != part - 1]
        self.config.hook.pytest_deselected(items=others)
        items[:] = items[part - 1 :: count]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped:
            fail_skip(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped and not hasattr(report, "wasxfail"):
            if framework := absent_framework(call.excinfo.value if call.excinfo else None):
                self.config.stash[LEFT_OUT][report.nodeid] = framework
            else:
                fail_skip(report)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.say(f"{report.nodeid} cannot be collected:\n{report.longreprtext}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        yield  # After the line that names the test.
        self.seconds = report.duration + (0 if report.when == "setup" else self.seconds)
        if report.when == "call":
            self.terminal.write(f" in {self.seconds:.1f} s", flush=True)
        if report.failed:
            self.say(report.longreprtext)
            for title, text in report.sections:
                self.say(f"-- {title}\n{text}")
        elif report.passed and report.when == "call":
            self.passed += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.config.option.tbstyle = "no"  # The summary need not show each failure again.
        if session.exitstatus == pytest.ExitCode.OK and not self.passed:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        self.is_success = session.exitstatus == pytest.ExitCode.OK

    def pytest_unconfigure(self) -> None:
        for name, framework in self.config.stash[LEFT_OUT].items():
            self.say(f"gpu-check: left out {name}, since {framework} is not installed")
        if self.is_success:
            self.say(f"gpu-check: all {self.passed} passed")
        elif not self.passed:
            self.say("gpu-check: no test passed")


def fail_skip(report: Any) -> None:
    path, line, reason = report.longrepr
    report.outcome = "failed"
    report.longrepr = f"A skip fails gpu-check. {reason} ({path}:{line})"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--part", default="1/1", help="K/N: every Nth test, from the Kth")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[LEFT_OUT] = {}
    config.pluginmanager.register(Rules(config))
