import hashlib
import http.server
import io
import pickle
import threading
import zipfile

import numpy as np
import pytest

from physiolab.data import fetch
from physiolab.data.catalogue import DATASETS, simulated_windows
from physiolab.data.folds import check_disjoint, make_folds, support_and_query
from physiolab.data.simulate import simulate
from physiolab.errors import InputError
from physiolab.inference.pairing import drift_per_subject
from physiolab.signals.filters import resample


@pytest.mark.parametrize("split", ["loso", "4-fold", "paper"])
@pytest.mark.parametrize("count", [5, 12, 33])
def test_folds_partition_the_people(split, count):
    people = [f"p{k}" for k in range(count)]
    folds = make_folds(people * 2, split)
    assert all(sorted(fold.train + fold.validation + fold.test) == sorted(people) for fold in folds)
    assert split == "paper" or sorted(name for fold in folds for name in fold.test) == sorted(people)


def test_scg_query_beats_come_after_the_support_and_share_no_sample():
    windows = simulated_windows("scg", 1, 60)
    [(support, query)] = support_and_query(windows, 16)
    assert len(support) == 16 and windows.start[query].min() >= windows.start[support].max() + 1024
    with pytest.raises(InputError, match="share samples"):
        check_disjoint(windows.select(support), windows.select(support[-1:]))
    with pytest.raises(InputError, match=f"has {len(windows)} usable beats"):
        support_and_query(windows, 128)


@pytest.mark.parametrize(
    ("name", "records", "people"),
    [
        ("troika", 12, 7),
        ("bidmc", 53, 46),
        ("challenge2015", 248, 241),
        ("perform_af", 15, 15),
        ("bami", 12, 12),
        ("galaxyppg", 2, 2),
        ("welltory", 10, 10),
        ("wrist_exercise", 5, 3),
        ("vhd", 36, 36),
        ("senssmarttech", 338, 32),
    ],
)
def test_loaders_group_records_by_person(real, name, records, people):
    subjects = [recording.subject for recording in DATASETS[name].load(real(name))]
    assert (len(subjects), len(set(subjects))) == (records, people)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def subject_pickle(counts_per_g):
    person = simulate(600, 120, motion=0)

    def at(fs, *names, speed=1):
        return np.stack([resample(person[name].values, 250 * speed, fs, 119 * fs) for name in names], 1)

    wrist = {"BVP": at(64, "ppg_wrist", speed=1 - 1 / 3000), "ACC": counts_per_g * at(32, "acc_x", "acc_y", "acc_z")}
    return pickle.dumps({"signal": {"chest": {"ECG": at(700, "ecg")}, "wrist": wrist}}, protocol=2)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `files` on loopback; a name in `broken` is cut off halfway. Data goes to a temporary folder."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            served.asked.append(name)
            content = served.files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if name in served.broken else content)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("PHYSIOLAB_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetch, "SOURCES", {})
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.broken, served.asked = {}, set(), []
        served.url = f"http://127.0.0.1:{served.server_port}/"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize("name", ["dalia", "wesad"])
def test_archives_are_fetched_checked_and_read_in_g(server, tmp_path, name):
    if name == "dalia":
        content = zipped({"data.zip": zipped({"PPG_FieldStudy/S1/S1.pkl": subject_pickle(1)})})
    else:
        content = zipped({"WESAD/S2/S2.pkl": subject_pickle(64)})
    fetch.SOURCES[name] = fetch.Source(server.url + "all", "sha256:" + hashlib.sha256(content).hexdigest())
    for server.files["all"], server.broken, message in ((content, {"all"}, "broke off"), (content[1:], (), "checksum")):
        with pytest.raises(InputError, match=message):
            fetch.fetch(name, progress=False)
        assert not list((tmp_path / name).iterdir())
    server.files["all"] = content
    fetch.fetch(name, progress=False)
    windows = DATASETS[name].windows("ecg")
    [stream], [drift] = windows.streams.values(), drift_per_subject(windows).values()
    assert np.linalg.norm(stream[2:], axis=0).mean() == pytest.approx(1, abs=0.02)
    assert drift == pytest.approx(20, abs=4)


def test_a_physionet_fetch_resumes_and_is_not_used_half_done(server, tmp_path):
    server.files = {"bidmc01.hea": b"first file", "bidmc02.hea": b"second file", "other.csv": b"not wanted"}
    sums = "".join(f"{hashlib.sha256(content).hexdigest()} {name}\n" for name, content in server.files.items())
    server.files["SHA256SUMS.txt"], server.broken = sums.encode(), {"bidmc02.hea"}
    fetch.SOURCES["bidmc"] = fetch.Source(server.url, wanted=r".*\.hea")
    with pytest.raises(InputError, match="broke off"):
        fetch.fetch("bidmc", progress=False)
    with pytest.raises(InputError, match="only partly fetched"):
        DATASETS["bidmc"].windows("ecg")
    server.broken = ()
    fetch.fetch("bidmc", progress=False)
    assert server.asked.count("bidmc01.hea") == 1
    assert sorted(path.name for path in (tmp_path / "bidmc").iterdir()) == ["bidmc01.hea", "bidmc02.hea"]


def test_a_pickle_that_holds_anything_but_arrays_is_refused(tmp_path):
    (tmp_path / "S1.pkl").write_bytes(pickle.dumps({"signal": tmp_path}))
    with pytest.raises(InputError, match="not an array"):
        list(DATASETS["dalia"].load(tmp_path))


def test_missing_data_says_where_to_get_it_and_where_to_put_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PHYSIOLAB_DATA", str(tmp_path))
    with pytest.raises(InputError, match=rf"{tmp_path}/bidmc\. Get it from PhysioNet"):
        DATASETS["bidmc"].windows("ecg")
