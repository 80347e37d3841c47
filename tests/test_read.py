import zipfile
from types import SimpleNamespace

import edfio
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from physiolab import InputError, read
from physiolab.files.read import recordings_in

T = np.arange(640) / 64
TABLE = pd.DataFrame(
    {"time": T, "ppg": np.sin(7 * T).round(4), "acc_x": 0.25, "acc_y": -0.5, "acc_z": np.cos(T).round(4)}
)
CLEAN = TABLE.to_csv(index=False)
DATES = pd.Timestamp("2026-03-04 23:59:55") + pd.to_timedelta(T, "s")
TEXTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "capitals": CLEAN.upper(),
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Pilot study, visit 2\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n1.0,", "\n\n,,,,\n1.0,") + "\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "axes reversed": TABLE[["time", "acc_z", "acc_y", "acc_x", "ppg"]].to_csv(index=False),
    "milliseconds": TABLE.assign(time=1000 * T).to_csv(index=False),
    "nanoseconds": TABLE.assign(time=1_700_000_000 * 10**9 + (T * 1e9).astype(int)).to_csv(index=False),
    "iso dates": TABLE.assign(time=DATES).to_csv(index=False),
    "day first": TABLE.assign(time=DATES.strftime("%d.%m.%Y %H:%M:%S.%f")).to_csv(index=False),
    "month first": TABLE.assign(time=DATES.strftime("%m/%d/%Y %H:%M:%S.%f")).to_csv(index=False),
    "milli-g": (TABLE * [1, 1, 1000, 1000, 1000])
    .rename(columns=lambda n: n + " [mg]" * ("acc" in n))
    .to_csv(index=False),
}


def assert_is_the_table(recording):
    for kind in TABLE.columns[1:]:
        assert recording.pick(kind).fs == pytest.approx(64, abs=1e-3)
        assert np.allclose(recording.pick(kind).values, TABLE[kind], atol=1e-5)


@pytest.mark.parametrize("name", TEXTS)
def test_text_as_users_save_it(name, tmp_path):
    (tmp_path / "a.csv").write_bytes(TEXTS[name].encode())
    assert_is_the_table(read(tmp_path / "a.csv"))


def test_other_tables_are_recognised_from_their_content(tmp_path):
    arrays = {"fs": 64, **{name: TABLE[name].to_numpy() for name in TABLE.columns[1:]}}
    TABLE.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    TABLE.to_parquet(tmp_path / "b.parquet")
    savemat(tmp_path / "c.mat", arrays)
    np.savez(tmp_path / "d.npz", **arrays)
    for path in list(tmp_path.iterdir()):
        assert_is_the_table(read(path.rename(path.with_suffix(".bin"))))
    assert_is_the_table(read(TABLE))
    assert read(TABLE["ppg"].to_numpy(), fs=64).pick("ppg").end == 10


def test_a_gap_stays_a_gap():
    ppg = read(TABLE.drop(range(200, 328))).pick("ppg")
    assert np.flatnonzero(np.isnan(ppg.values)).tolist() == list(range(200, 328))
    assert np.allclose(ppg.values[328:], TABLE["ppg"][328:])


@pytest.mark.parametrize(
    ("text", "fs", "message"),
    [
        (TABLE.drop(columns="time").to_csv(index=False), None, "Pass --fs"),
        (CLEAN, 100, "100 Hz.*64 Hz"),
        (CLEAN.replace("\n1.0,", "\n0.5,"), None, "backwards.*row 66"),
        (CLEAN.replace("acc_x", "ppg_red"), None, "--channel ppg=NAME"),
        (CLEAN.replace("\n1.0,0.657", "\n1.0,oops"), None, "Row 66.*oops"),
        (CLEAN + f"{15 * 86400},0,0,0,0\n", None, "limit is 14"),
        ("", None, "no rows"),
        (CLEAN.replace(",-0.5,", ",(0.5),"), None, r"Row 2.*\(0.5\)"),
    ],
    ids=["no rate", "wrong rate", "backwards", "two PPGs", "a word", "too long", "empty", "brackets"],
)
def test_bad_tables_name_the_cause(text, fs, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", fs).pick("ppg")


def test_an_archive_that_expands_absurdly_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("BVP.csv", b"0" * 2**27)
    with pytest.raises(InputError, match="expands"):
        read(tmp_path / "a.zip")


def test_edf_with_a_gap_padding_and_a_patient(tmp_path, cli):
    signal = edfio.EdfSignal(np.where(T < 9.5, TABLE["ppg"], 0), 64, label="Pleth")
    edfio.Edf([signal], patient=edfio.Patient(name="PRIVATE"), annotations=[]).write(path := tmp_path / "a.edf")
    path.write_bytes(path.read_bytes().replace(b"EDF+C", b"EDF+D").replace(b"+9\x14\x14\0", b"+12\x14\x14"))
    ppg = read(path).pick("ppg")
    assert np.flatnonzero(np.isnan(ppg.values)).tolist() == list(range(9 * 64, 12 * 64)) and ppg.end == 12.5
    assert "PRIVATE" not in cli("inspect a.edf")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


def test_biopac_channels_keep_their_own_rates(tmp_path, monkeypatch):
    """No Biopac file is at hand, so this stands in for what bioread returns."""
    parts = [("PPG100C", 641, 64.0), ("ECG100C", 5000, 500.0)]
    channels = [SimpleNamespace(name=n, data=np.ones(k), samples_per_second=fs, units="V") for n, k, fs in parts]
    marks = [SimpleNamespace(text="stand", sample_index=1000)]
    file = SimpleNamespace(
        channels=channels, event_markers=marks, samples_per_second=500, earliest_marker_created_at=None
    )
    monkeypatch.setattr("bioread.read_file", lambda path: file)
    (tmp_path / "a.acq").write_bytes(b"\0\0")
    assert [read(tmp_path / "a.acq").pick(kind).fs for kind in ("ppg", "ecg")] == [64, 500]
    assert read(tmp_path / "a.acq").events["stand"].tolist() == [2]


@pytest.mark.parametrize(
    ("name", "ppg_hz", "acc_hz"),
    [
        ("empatica_e4/S2_E4_Data.zip", 64, 32),
        ("embraceplus_avro/test_data.avro", 64, 64),
        ("polar_sensor_logger/Polar_Sense_PPG.txt", 54.75, 51.7),
        ("opensignals/bvp_sample.txt", 1000, None),
        ("wfdb/mixedsignals.hea", 124.945, None),
        ("wfdb/041s/041s.hea", 125, None),
        ("edf/s2_low_resistance_bike.edf", 256, 256),
        ("edf/s3_low_resistance_bike.edf", 256, 256),
    ],
)
def test_real_device_files_are_read_and_translated(real, model, name, ppg_hz, acc_hz):
    recording = read(real("formats") / name)
    assert recording.pick("ppg").fs == pytest.approx(ppg_hz, abs=0.02)
    if acc_hz:
        axes = [recording.pick(f"acc_{axis}") for axis in "xyz"]
        assert axes[0].fs == pytest.approx(acc_hz, abs=0.05)
        assert np.nanmedian(np.linalg.norm([axis.values for axis in axes], axis=0)) == pytest.approx(1, abs=0.15)
    assert 45 < model.translate(recording).beats["heart_rate_bpm"].median() < 130


def test_a_real_e4_folder_whose_files_end_apart(real):
    recording = read(real("formats") / "empatica_e4/unequal_lengths")
    assert (recording.pick("ppg").fs, recording.pick("acc_x").fs) == (64, 32)
    assert recording.pick("ppg").end != recording.pick("acc_x").end


def test_a_polar_session_counts_once_under_its_ppg_file(real):
    assert [path.stem for path in recordings_in(real("formats") / "polar_sensor_logger")] == ["Polar_Sense_PPG"]


def test_a_real_shimmer_export(real):
    recording = read(real("formats") / "shimmer" / "semicolon.csv")
    assert recording.pick("acc_x").unit == "g" and not recording.find("ppg")


def test_a_library_s_fault_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    edfio.Edf([edfio.EdfSignal(np.sin(np.arange(640.0)), 64, label="ppg")]).write(tmp_path / "a.edf")
    monkeypatch.setattr(edfio, "read_edf", lambda path: None)  # an old version, which lacks an argument
    with pytest.raises(TypeError, match="keyword argument"):
        read(tmp_path / "a.edf")
    monkeypatch.delattr(edfio, "read_edf")
    with pytest.raises(AttributeError):
        read(tmp_path / "a.edf")


@pytest.mark.parametrize("clock", ["even", "jittered", "hole", "dates", "none", "cut"])
def test_a_file_read_in_slabs_is_the_file_read_whole(clock, tmp_path, monkeypatch):
    rng, t = np.random.default_rng(0), np.arange(60000) / 64
    t = np.delete(t, np.s_[19990:21000]) if clock == "hole" else t
    stamps = (
        pd.to_datetime(1.7e9 + t, unit="s")
        if clock == "dates"
        else t + rng.uniform(0, 0.004, len(t)) * (clock == "jittered")
    )
    table = pd.DataFrame({"time": stamps, "ppg": np.sin(t).round(5)})
    (path := tmp_path / "a.csv").write_text(
        table.iloc[:, int(clock == "none") :].to_csv(index=False) + "9" * (clock == "cut")
    )
    whole = read(path, 64)
    monkeypatch.setattr("physiolab.files.delimited.BLOCK_BYTES", 2**16)
    monkeypatch.setattr("physiolab.files.delimited.SLAB_CELLS", 20000)
    monkeypatch.setattr("physiolab.files.frames.SHARED", 2000)
    parts = read(path, 64)
    assert parts.started == whole.started and abs(parts.duration - whole.duration) < 0.02
    assert np.nanmax(np.abs(parts["ppg"].values - np.sin(parts["ppg"].times))) < 0.005
    assert np.isnan(parts["ppg"].values).sum() == np.isnan(whole["ppg"].values).sum()
