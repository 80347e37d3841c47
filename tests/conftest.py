import os
import tempfile

import pytest

os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("OMP_NUM_THREADS", "1")
_cache = tempfile.TemporaryDirectory(prefix="physiolab-cache-")
os.environ["PHYSIOLAB_CACHE"] = _cache.name


@pytest.fixture(scope="session")
def real():
    """`real("troika")` is that path under PHYSIOLAB_DATA; the test is skipped when it is absent."""
    from physiolab.storage import data_dir

    def locate(name):
        path = data_dir() / name
        if not path.exists():
            pytest.skip(f"real data {name!r} is not under PHYSIOLAB_DATA")
        return path

    return locate
