"""From recordings to a paper's tables: wall clocks, `beats`, `hrv` and `validate`."""

import json
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import edfio
import neurokit2 as nk
import numpy as np
import pandas as pd
import pytest
import wfdb
from scipy import stats

import physiolab
from physiolab import InputError
from physiolab.data.catalogue import DATASETS
from physiolab.data.simulate import simulate
from physiolab.evaluation.agreement import limits
from physiolab.signals.filters import resample

START = 1_700_049_600  # 2023-11-15 12:00 UTC


def heart(seed, count=400, spread=0.02):
    """Intervals in seconds that follow breathing and slower waves."""
    rng, k = np.random.default_rng(seed), np.arange(count)
    return rng.uniform(0.6, 1) * (1 + spread * (np.sin(k * 1.3) + np.sin(k * 0.45) + 0.4 * rng.normal(size=count)))


def e4(folder, person, tags=()):
    folder.mkdir(parents=True)
    ppg = resample(person["ppg_wrist"].values, 250, 64, int(person.duration * 64))
    np.savetxt(folder / "BVP.csv", [START, 64, *ppg], "%.6f")
    (folder / "tags.csv").write_text("".join(f"{START + t}.00\n" for t in tags))


@pytest.fixture(scope="module")
def gapped(person):
    """With 30 s missing, and a wall clock."""
    values = np.where(
        (person["ppg_wrist"].times > 60) & (person["ppg_wrist"].times < 90), np.nan, person["ppg_wrist"].values
    )
    started = pd.Timestamp("2024-05-01 09:30:00.25+02:00")
    return replace(person, channels={"ppg": replace(person["ppg_wrist"], values=values)}, started=started)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (lambda t: {"time": t.astype("int64") // 10**6}, "2024-05-21T09:30:00+00:00"),
        (lambda t: {"time": t.strftime("%Y-%m-%dT%H:%M:%S.%f+05:30")}, "2024-05-21T09:30:00+05:30"),
        (lambda t: {"time": t.strftime("%d/%m/%Y %H:%M:%S.%f")}, "2024-05-21T09:30:00"),
        (lambda t: {"time": t.tz_localize("America/New_York")}, "2024-05-21T09:30:00-04:00"),
        (lambda t: {"Date": t.strftime("%d.%m.%Y"), "Time": t.strftime("%H:%M:%S.%f")}, "2024-05-21T09:30:00"),
        (
            lambda t: {"t_ms": 20 * np.arange(len(t)) + 700, "stamp": t.strftime("%Y-%m-%d %H:%M:%S.%f")},
            "2024-05-21T09:30:00",
        ),
        (lambda t: {"time": np.arange(len(t)) / 50}, None),
        (lambda t: {"time": t.strftime("01/02/2024 %H:%M:%S.%f")}, None),
    ],
)
def test_readers_keep_the_wall_clock(columns, expected):
    times = pd.date_range("2024-05-21 09:30", periods=500, freq="20ms", unit="ns")
    started = physiolab.read(pd.DataFrame(columns(times) | {"ppg": np.sin(np.arange(500) / 7)})).started
    assert (started and started.isoformat()) == expected


def test_inspect_shows_the_clock_and_the_tags(cli, person, tmp_path):
    e4(tmp_path / "a", person, [30, 100])
    assert "Starts at 2023-11-15T12:00:00+00:00.\n2 marks 'tags', at 30.0, 100.0 s" in cli("inspect a")
    assert json.loads(cli("inspect a --json --channel time_zone=Asia/Tokyo"))["BVP"]["start_time"].endswith(
        "21:00:00+09:00"
    )
    assert physiolab.hrv("a", phases="marks")["start_s"].tolist() == [0, 30, 100]


def test_edf_annotations_are_phases(person, tmp_path):
    notes = [edfio.EdfAnnotation(10, 60, "rest"), edfio.EdfAnnotation(100, None, "task")]
    edfio.Edf([edfio.EdfSignal(person["ecg"].values.astype(float), 250, label="ECG")], annotations=notes).write(
        tmp_path / "a.edf"
    )
    table = physiolab.hrv(tmp_path / "a.edf", phases="marks").table
    assert table[["phase", "start_s", "end_s"]].to_numpy().tolist()[1:] == [["rest", 10, 70], ["task", 100, 180]]
    assert table["start_time"].isna().all()  # EDF's 1 January 1985 is no date


def test_a_cut_translation_keeps_its_clock_and_beats_in_edf_and_wfdb(model, gapped, tmp_path):
    result = model.translate(gapped.between(20, 170))
    for name in ("a.edf", "b.hea"):
        result.save(tmp_path / name)
        assert physiolab.read(tmp_path / name).started.isoformat() == "2024-05-01T09:30:20.250000+02:00"
    edf, header, own = edfio.read_edf(tmp_path / "a.edf"), wfdb.read_header(tmp_path / "b"), result.beats["time_s"] - 20
    begins = datetime(2024, 5, 1, 9, 30, 20, 250000)
    assert (
        datetime.combine(edf.startdate, edf.starttime) == datetime.combine(header.base_date, header.base_time) == begins
    )
    assert edf.labels == ("ECG ecg", "MISC confidence")
    assert np.allclose([note.onset for note in edf.annotations if note.text == "beat"], own, atol=1e-3)
    notes = wfdb.read_annotations(tmp_path / "b.atr")
    assert np.allclose(notes.sample[np.array(notes.symbol) == "N"] / 125, own, atol=0.005)
    table = pd.read_csv(tmp_path / "a.beats.csv")
    assert np.allclose((pd.to_datetime(table["time"]) - gapped.started).dt.total_seconds(), table["time_s"], atol=1e-3)


@pytest.mark.parametrize("extension", [".csv", ".parquet", ".txt", ".atr"])
def test_every_beat_file_reads_back_with_its_gap(model, gapped, extension, tmp_path):
    found = physiolab.beats(gapped)
    assert (
        np.allclose(found["time_s"], model.translate(gapped).beats["time_s"], atol=0.01)
        and abs(found.coverage - 5 / 6) < 0.02
    )
    found.save(path := tmp_path / f"beats{extension}")
    again, kept = physiolab.beats(path), found["interval_s"].dropna()
    assert again["interval_s"].max() < 1.6 and abs(again["interval_s"].count() - len(kept)) <= 2
    assert abs(physiolab.hrv(path)["rmssd_ms"][0] - physiolab.hrv(gapped)["rmssd_ms"][0]) < 1
    if extension == ".txt":
        assert np.allclose(np.loadtxt(path)[:, 1], kept, atol=1e-4)


LISTS = {
    "ms": lambda x, t: "\n".join(f"{1000 * v:.1f}" for v in x),
    "one line": lambda x, t: " ".join(f"{1000 * v:.1f}" for v in x),
    "seconds, commas": lambda x, t: "RR (s)\n" + "\n".join(f"{v:.4f}".replace(".", ",") for v in x),
    "times": lambda x, t: "My strap\n\nTime_s\n" + "\n".join(f"{v:.4f}" for v in [0, *t]),
    "bare times": lambda x, t: "\n".join(f"{v:.4f}" for v in [0, *t]),
    "remarks": lambda x, t: "time_s,Remarks\n" + "\n".join(f"{v:.4f},ok" for v in [0, *t]),
    "e4": lambda x, t: f"{START}.000000, IBI\n" + "\n".join(f"{a:.4f},{b:.4f}" for a, b in zip(t, x, strict=True)),
    "arrival": lambda x, t: (
        "Phone timestamp;RR-interval [ms]\n"
        + "\n".join(
            f"{pd.Timestamp(START + np.ceil(a), unit='s').isoformat()};{1000 * b:.1f}"
            for a, b in zip(t, x, strict=True)
        )
    ),
    "following": lambda x, t: (
        "phoneTimestamp,duration\n"
        + "\n".join(f"{1000 * (START + a - b):.0f},{1000 * b:.1f}" for a, b in zip(t, x, strict=True))
    ),
}


@pytest.mark.parametrize("layout", LISTS)
def test_lists_of_beats(layout, tmp_path):
    intervals = heart(0, 300)
    (tmp_path / "list.txt").write_text(LISTS[layout](intervals, intervals.cumsum()))
    [row] = physiolab.hrv(tmp_path / "list.txt", window=600).table.itertuples()
    assert abs(row.rmssd_ms - 1000 * np.diff(intervals).std()) < 0.2 and row.coverage > 0.98


def test_samples_are_never_taken_for_a_list(person, tmp_path):
    np.savetxt(tmp_path / "counts.txt", 600 + 80 * person["ppg_wrist"].values[::5], "%d")
    with pytest.raises(InputError, match="--fs"):
        physiolab.beats(tmp_path / "counts.txt")
    assert physiolab.beats(tmp_path / "counts.txt", fs=50).origin == "PPG"
    with pytest.raises(InputError):
        physiolab.beats(pd.DataFrame({"time": np.arange(300.0), "hr": 70 + np.sin(np.arange(300))}))
    samples = np.rint(heart(0).cumsum() * 500)
    with pytest.raises(InputError, match="milliseconds or samples"):
        physiolab.beats(samples)
    assert np.allclose(physiolab.beats(samples, fs=500)["time_s"], samples / 500)


@pytest.mark.parametrize("seed", range(5))
def test_every_figure_agrees_with_neurokit(seed):
    peaks = np.rint(1000 * np.append(0, heart(seed, 150 * (seed + 2), 0.04).cumsum())).astype(int)
    [ours] = physiolab.hrv(peaks / 1000, window=3600).table.itertuples()
    theirs = pd.concat([nk.hrv_time(peaks, 1000), nk.hrv_frequency(peaks, 1000, normalize=False)], axis=1).iloc[0]
    assert np.allclose(
        [60000 / ours.hr_bpm, ours.rmssd_ms, ours.sdnn_ms, ours.pnn50],
        theirs[["HRV_MeanNN", "HRV_RMSSD", "HRV_SDNN", "HRV_pNN50"]].astype(float),
    )
    assert np.allclose([ours.lf_ms2, ours.hf_ms2], theirs[["HRV_LF", "HRV_HF"]].astype(float), rtol=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_gaps_and_ectopic_missed_or_added_beats_leave_rmssd_alone(seed):
    rng, clean = np.random.default_rng(seed), np.append(0, heart(seed).cumsum())
    times, at = clean.copy(), rng.choice(np.arange(10, 300, 10), 8, replace=False)
    times[at[:4]] -= rng.uniform(0.2, 0.4, 4) * np.diff(clean).mean()
    times = np.sort(np.append(np.delete(times, [*at[4:6], *range(320, 350)]), clean[at[6:]] + 0.3))
    before, after = (physiolab.hrv(t, window=900).table.iloc[0] for t in (clean, times))
    assert abs(after["rmssd_ms"] / before["rmssd_ms"] - 1) < 0.06 and 0.8 < after["coverage"] < 0.92


def test_an_irregular_heart_is_marked_and_not_smoothed():
    intervals = np.random.default_rng(0).lognormal(-0.3, 0.22, 300)
    [row] = physiolab.hrv(intervals, window=600).table.itertuples()
    assert row.irregular and np.isclose(row.rmssd_ms, 1000 * np.sqrt(np.mean(np.diff(intervals) ** 2)))
    assert not physiolab.hrv(heart(0))["irregular"].any()


def test_a_poor_or_short_window_gets_a_reason_and_no_figure(gapped):
    spans = {"brief": (0, 20), "minute": (0, 60), "hole": (55, 95), "all": (0, 180), "late": (500, 600)}
    table = physiolab.hrv(
        gapped, phases=pd.DataFrame([(k, *v) for k, v in spans.items()], columns=["phase", "start", "end"])
    ).table
    has = table[["hr_bpm", "rmssd_ms", "hf_ms2", "lf_ms2"]].notna().sum(axis=1).tolist()
    assert has == [1, 3, 0, 3, 0]
    assert [reason.split(" for")[0][:12] for reason in table["reason"]] == [
        "too short",
        "too short",
        "clear normal",
        "too broken",
        "outside the ",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "phase,start,end\nrest,30,150",
        "Diary\n\nPhase;Start;End;Notes\n\nrest;30,0;150,0;calm\n;;;",
        "phase,start,end\nrest,2023-11-15T12:00:30Z,2023-11-15T13:02:30+01:00",
        "phase,start,end\nrest,2023-11-15 12:00:30,2023-11-15 12:02:30",
        "phase\tstart\tend\nrest\t11/15/2023 12:00:30 PM\t11/15/2023 12:02:30 PM",
        "phase,start,end\nrest,12:00:30,12:02:30",
        "phase,start,end\nrest,0:30,2:30",
        "phase,start,end\nrest,45245.5003472222,45245.5017361111",
        'phase,notes,start,end\nrest,"calm,\nsays ""fine""",30,150',
        f"phase,start,end\nrest,{START + 30}000,{START + 150}000",
    ],
)
def test_phases_as_people_write_them(text, tmp_path):
    (tmp_path / "phases.csv").write_text(text)
    beats = pd.DataFrame({"time": START + np.append(0, heart(0).cumsum())})
    [row] = physiolab.hrv(beats, phases=tmp_path / "phases.csv").table.itertuples()
    assert (row.phase, row.start_s, row.end_s, row.start_time.isoformat()) == (
        "rest",
        30,
        150,
        "2023-11-15T12:00:30+00:00",
    )


@pytest.mark.parametrize("end", ["21e308", "9" * 30])
def test_an_absurd_phase_time_is_named(end):
    phases = pd.DataFrame({"phase": ["rest"], "start": ["0"], "end": [end]})
    with pytest.raises(InputError, match="no date and time"):
        physiolab.hrv(heart(0), phases=phases)


@pytest.mark.parametrize("count", [400, 20000], ids=["fits only there", "fits twice"])
def test_local_phases_on_a_utc_clock_need_their_zone(count):
    beats = pd.DataFrame({"time": START + np.append(0, heart(0, count).cumsum())})
    diary = pd.DataFrame({"phase": ["rest"], "start": ["2023-11-15 13:00:30"], "end": ["2023-11-15 13:02:30"]})
    with pytest.raises(InputError, match="time_zone"):
        physiolab.hrv(beats, phases=diary)
    assert physiolab.hrv(beats, phases=diary, channels={"time_zone": "Europe/Berlin"})["start_s"].tolist() == [30]


def test_a_folder_goes_to_its_tables_past_an_unreadable_file(cli, person, tmp_path):
    e4(tmp_path / "study/P1", person)
    e4(tmp_path / "study/=P2", simulate(501, 130, motion=0))
    (tmp_path / "study/P3.zip").write_bytes(b"PK cut short")
    (tmp_path / "study/phases.csv").write_text("phase,start,end,file\nrest,0,60,\ntask,60,180,p1\ntask,60,120,P9")
    line = "hrv study --phases study/phases.csv --out study/hrv.csv --overwrite"
    assert cli(line) == cli(line) and "Left out P3.zip" in cli(line) and (tmp_path / "study/hrv.png").exists()
    table = pd.read_csv("study/hrv.csv")
    assert table["file"].tolist() == ["P3.zip", "'=P2", "P1", "P1", "P9"] and table["rmssd_ms"].count() == 3
    assert table["start_time"][3] == "2023-11-15T12:01:00.000+00:00"

    for name in ("phases.csv", "hrv.csv"):
        (tmp_path / "study" / name).unlink()
    assert "2 of 3 recordings" in cli("beats study --out study/out")
    made = (tmp_path / "study/out/P1.beats.csv").stat().st_mtime_ns
    cli("beats study --out study/out")
    summary = pd.read_csv("study/out/summary.csv", index_col="file")
    assert (tmp_path / "study/out/P1.beats.csv").stat().st_mtime_ns == made and summary["problem"].count() == 1
    assert summary.loc["P1", "coverage"] == 1 and summary.loc["P1", "beats"] == len(
        pd.read_csv("study/out/P1.beats.csv")
    )
    assert physiolab.hrv("study/out")["file"].tolist() == ["=P2.beats.csv", "P1.beats.csv"]


def test_processes_give_what_threads_give_and_a_killed_folder_resumes(cli, save, person, monkeypatch):
    Path("raw").mkdir()
    for k in range(3):
        save(f"raw/{k}.csv", person.between(50 * k, 50 * k + 40), ppg="ppg_wrist")
    Path("raw/broken.csv").write_text("broken")
    threads = physiolab.beats_folder("raw", "a"), physiolab.hrv("raw").table
    monkeypatch.setattr("physiolab.inference.batch.MANY", 2)
    assert threads[0].equals(physiolab.beats_folder("raw", "b")) and threads[1].equals(physiolab.hrv("raw").table)
    with pytest.raises(SystemExit, match="1 of 4 recordings failed"):
        cli("translate raw --out c")
    assert len(pd.read_csv("c/2.beats.csv")) == threads[0]["beats"][2]

    record = json.loads(Path("b/beats.json").read_text())
    Path("b/beats.json").write_text(json.dumps(record | {"inputs": {}, "notes": {}}))
    assert physiolab.beats_folder("raw", "b")["beats"].equals(threads[0]["beats"])


@pytest.mark.parametrize(
    "line",
    [
        "beats a.csv --out a.csv",
        "hrv a.csv --out a.csv",
        "hrv . --out a.csv",
        "hrv a.csv --phases summary.csv --out summary.csv",
        "validate a.csv --reference summary.csv --out .",
    ],
)
def test_no_table_replaces_an_input(cli, save, person, line, tmp_path):
    save("a.csv", person, ppg="ppg_wrist")
    (tmp_path / "summary.csv").write_text("phase,start,end\nrest,0,60")
    with pytest.raises(SystemExit, match="replace the input"):
        cli(line + " --overwrite")


def test_limits_for_repeated_measures_follow_the_analysis_of_variance():
    rng = np.random.default_rng(0)
    groups = [rng.normal(rng.normal(0, 3), 1, 5) for _ in range(8)]
    within = np.mean([group.var(ddof=1) for group in groups])
    between = stats.f_oneway(*groups).statistic * within
    bias, _, high = limits(np.concatenate(groups), np.repeat(np.arange(8), 5))
    assert np.isclose(high - bias, 1.96 * np.sqrt((between - within) / 5 + within))


def test_a_study_is_validated_and_each_unpaired_file_is_named(cli, save, tmp_path):
    people = [simulate(600 + k, 150, ectopic_rate=0) for k in range(3)]
    for k, person in enumerate(people):
        save(f"{k}.csv", person, ppg="ppg_wrist", acc_x="acc_x", acc_y="acc_y", acc_z="acc_z", ecg="ecg")
    shutil.copy("0.csv", "<b>.csv")
    pd.DataFrame({"time_s": people[1].events["beats"] * (1 + 3e-4) + 40}).to_csv("times.csv", index=False)
    np.savetxt("rr.txt", 1000 * np.diff(people[2].events["beats"][20:]), "%d")
    pd.read_csv("0.csv").assign(ppg=np.random.default_rng(0).normal(size=37500)).to_csv("noise.csv", index=False)
    rows = ["A,0.csv,", "B,1.csv,times.csv", "C,2.csv,rr.txt", "D,<b>.csv,rr.txt", "E,noise.csv,", "F,absent.csv,"]
    (tmp_path / "study.csv").write_text("\n".join(["subject,file,reference", *rows]))
    assert "Paired 3 of 6" in cli("validate study.csv --out checked")
    table = pd.read_csv("checked/agreement.csv")
    assert np.allclose(table["offset_s"][:3], [0, 40, -people[2].events["beats"][20]], atol=0.15)
    assert table["f1_100ms"][:3].min() > 0.9 and table["hr_error"].max() < 2 and table["f1_100ms"][3:].isna().all()
    for problem, cause in zip(
        table["problem"][3:], ("Both are clear", "The PPG has clear beats", "no such file"), strict=True
    ):
        assert cause in problem
    overall = pd.read_csv("checked/summary.csv", index_col="motion")
    assert overall.loc["all", "people"] == 3 and np.isclose(
        overall["minutes"][1:].sum(), overall.loc["all", "minutes"], atol=0.01
    )
    page = (tmp_path / "checked/report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and page.count("data:image/png") == 4


def test_agreement_has_known_answers():
    truth = heart(1, 600).cumsum()
    device = np.delete(truth, np.s_[300:360]) + 7
    row = physiolab.validate(device, np.delete(truth, np.s_[100:130])).table.iloc[0]
    assert np.allclose(row[["offset_s", "precision", "sensitivity"]].astype(float), [-7, 1, 510 / 570], atol=0.003)
    assert abs(row["coverage"] - 0.9) < 0.01 and row["hr_error"] < 0.05


def test_scg_asks_for_calibration(person):
    with pytest.raises(InputError, match="physiolab calibrate"):
        physiolab.translate(person, "scg", channels={"source": "scg_apex"})


def test_validate_finds_every_treadmill_offset(real):
    real("bami")
    for recording in DATASETS["bami"].everything():
        row = physiolab.validate(recording, recording.events["beats"]).table.iloc[0]
        assert -4.7 < row["offset_s"] < -1.5 and row["f1_100ms"] > 0.9, recording.name


def test_real_wristbands_and_straps(real):
    watch = real("galaxyppg/P02")
    checked = physiolab.validate(watch / "GalaxyWatch/PPG.csv", watch / "PolarH10/IBI.csv").overall.iloc[0]
    assert checked["rmssd_error_ms"] < 4 and checked["hrv_answered"] > 0.65
    assert physiolab.read(real("formats/embraceplus_avro")).started.utcoffset().seconds == 3600
    assert physiolab.read(real("formats/polar_sensor_logger")).started.year > 2019


def test_a_phone_camera_s_colour_is_chosen_and_its_sharp_pulse_is_a_pulse(real):
    for name, rmssd in (("subject_16", 88), ("subject_20", 36)):
        found = physiolab.hrv(real(f"welltory/{name}/PPG.csv"), window=60)
        assert abs(found["rmssd_ms"][0] - rmssd) < 12, name
