"""A pytest plugin for macOS, which NVIDIA's packages do not serve: what fails for want of them is skipped."""

import subprocess

import pytest

REASON = "needs NVRTC or ptxas, which macOS lacks"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _excuse(report, report.call, collector.path) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    return _excuse(report, call, item.path) if report.failed else report


def _excuse(report, call, path):
    error = call.excinfo and call.excinfo.value
    if _comes_from_missing_cuda(error) or _child_missed_cuda(error, report):
        report.outcome, report.longrepr = "skipped", (str(path), None, REASON)
    return report


def _comes_from_missing_cuda(error):
    if error is None:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(map(_comes_from_missing_cuda, error.exceptions))
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "cuda":
        return True
    return _comes_from_missing_cuda(error.__cause__ or error.__context__)


def _child_missed_cuda(error, report):
    failed = isinstance(error, subprocess.CalledProcessError)
    return failed and "No module named 'cuda'" in f"{error.stderr}{report.capstderr}"
