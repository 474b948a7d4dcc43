import pytest

import qdequant
from tests.models import samples


@pytest.fixture
def open_sample(tmp_path):
    """Gives a sample as a `Model`, by default with a 16-bit cache."""

    def open_sample(name, *, metadata=None, tensors=None, **options):
        path = samples.write(
            name, tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf", metadata=metadata, tensors=tensors
        )
        return qdequant.Model(path, **{"k_bits": 16, "v_bits": 16} | options)

    return open_sample
