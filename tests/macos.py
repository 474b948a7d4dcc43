"""A pytest plugin for macOS, which NVIDIA's packages do not serve: what fails for want of them is skipped."""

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
    if call.excinfo and _comes_from_missing_cuda(call.excinfo.value):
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
