from typing import NamedTuple

import pytest

from qdequant.cli import main
from tests.files.builders import small_model, write


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def assert_failed(self, cause):
        assert self.status == 1
        assert cause in self.err
        assert self.err.endswith("\n")
        assert self.err[:-1].isprintable()


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.gguf", small_model())[0]
