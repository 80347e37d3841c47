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


@pytest.fixture(scope="session")
def model():
    import physiolab

    return physiolab.load_model()


@pytest.fixture(scope="session")
def person():
    """Three still minutes of a simulated person whom no bundled model has met."""
    from physiolab.data.simulate import simulate

    return simulate(seed=500, seconds=180, motion=0)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Returns what it printed; an error's message comes as `SystemExit`."""
    from physiolab.cli.main import main

    monkeypatch.chdir(tmp_path)

    def call(line, *more):
        try:
            main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            if stop.code:
                assert len(str(stop.code).splitlines()) <= 2
                raise
        return capsys.readouterr().out

    return call


@pytest.fixture(scope="session")
def save():
    """`save(path, recording, ppg="ppg_wrist")` writes those channels as CSV columns, after a time column."""
    import pandas as pd

    def write(path, recording, **columns):
        times = recording[next(iter(columns.values()))].times
        table = pd.DataFrame({"time": times, **{name: recording[old].values for name, old in columns.items()}})
        table.to_csv(path, index=False, float_format="%.5f")
        return path

    return write
