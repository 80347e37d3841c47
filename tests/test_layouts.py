"""Files as people really record them. Each is written here, with a pulse whose rate and samples are known."""

import gzip
import json
import shlex
import struct
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import physiolab
from physiolab import InputError, read
from physiolab.cli.options import pairs
from physiolab.data.simulate import simulate
from physiolab.evaluation.metrics import f1
from physiolab.files.read import recordings_in
from physiolab.signals.filters import resample

FS, ROWS = 64, np.arange(64 * 40)
T, UNIX = ROWS / FS, 1_700_000_000
PERSON = simulate(510, 480, motion=0)
PPG = resample(PERSON["ppg_wrist"].values, 250, FS, len(T)).round(4)
ECG = resample(PERSON["ecg"].values, 250, FS, len(T)).round(4)
MOMENTS = pd.Timestamp("2026-03-04 23:59:40") + pd.to_timedelta(T, "s")
RNG = np.random.default_rng(0)


def table(columns, **options):
    return pd.DataFrame(columns).to_csv(index=False, **options)


def lines(*columns, sep=","):
    return table(dict(enumerate(columns)), header=False, sep=sep)


def bursts(size, jitter=0.01):
    """Stamped on arrival: a packet's rows are microseconds apart, some time after its last sample."""
    return UNIX + (ROWS // size + 1) * size / FS + RNG.exponential(jitter, len(T))[ROWS // size] + ROWS % size * 4e-5


def assert_is_the_pulse(recording, values=PPG, lost=0):
    ppg = recording.pick("ppg")
    assert ppg.fs == pytest.approx(FS, rel=2e-3) and len(ppg.values) == len(values) - lost
    assert min(np.abs(ppg.values - part).max() for part in (values[lost:], values[: len(ppg.values)])) < 2e-3


STAMPS = MOMENTS.strftime("%H:%M:%S.%f")
TEXTS = {
    "bursts": table({"timestamp": bursts(12), "ppg": PPG}),
    "large bursts": table({"timestamp": bursts(73, 0.03), "ppg": PPG}),
    "steps back": table({"time": 1000 * (UNIX + T + RNG.uniform(0, 0.04, len(T))[ROWS // 20]), "ppg": PPG}),
    "whole seconds": table({"time": (UNIX + T + 0.4).astype(int), "ppg": PPG}),
    "epoch first": table({"epoch": ROWS // 128, "time": T, "ppg": PPG}),
    "minutes": table({"Time (min)": T / 60, "ppg": PPG}),
    "minutes by name": table({"time_min": T / 60, "ppg": PPG}),
    "some rows": table({"Time": np.where(ROWS % 50 == 7, T, np.nan), "PLETH": PPG}),
    "three rows": table({"Time": np.where((ROWS < 2) | (ROWS[-1] == ROWS), T, np.nan), "PLETH": PPG}),
    "timer": table({"timer": 1000 * T, "ppg": PPG}),
    "no header": lines((41e6 + 1e6 * T).astype(int), PPG),
    "Excel days": table({"time": 45244.99 + T / 86400, "ppg": PPG}),
    "colon before ms": table({"time": [f"{s[:8]}:{int(s[9:12])}" for s in STAMPS], "ppg": PPG}),
    "UTC": table({"time": MOMENTS.strftime("%Y-%m-%d %H:%M:%S.%f UTC"), "ppg": PPG}),
    "AM and PM": table({"time": MOMENTS.strftime("%I:%M:%S.%f %p"), "ppg": PPG}),
    "AM and PM with dates": table({"time": MOMENTS.strftime("%m/%d/%Y %I:%M:%S.%f %p"), "ppg": PPG}),
    "date apart": table({"Date": MOMENTS.strftime("%d.%m.%Y"), "Time": STAMPS, "ppg": PPG}),
    "unused columns": table(
        {"device": "band 2", "firmware": "1.4.2", "born": "1990-02-03", "worn": ROWS % 9 > 0, "time": T, "ppg": PPG}
        | {"note": np.where(ROWS == 99, "cough", ""), "level": np.where(ROWS % 7, "3", "low"), "site": "left wrist"}
    ),
    "a switch": table({"time": T, "ppg_on_skin": ROWS % 2, "ppg": PPG}),
    "PhysioNet": "'Elapsed time','PLETH'\n'hh:mm:ss.mmm','NU'\n" + lines([f"'0:{t:06.3f}'" for t in T], PPG),
    "PhysioNet in seconds": "'Elapsed time','II','PLETH'\n'seconds','mV','NU'\n" + lines(T, ECG, PPG),
    "PhysioNet in samples": "'sample interval','PLETH'\n'0.015625 sec','NU'\n" + lines(ROWS, PPG),
    "LabChart": "Interval=\t15.625 ms\nDateFormat=\t\nChannelTitle=\tECG\tPPG\nRange=\t2 V\t2 V\n"
    + lines(T, ECG, PPG, sep="\t"),
    "AcqKnowledge": "a.acq\n15.625 msec/sample\n2 channels\nECG100C\nmV\nPPG100C\nVolts\n"
    + "min\tCH1\tCH2\t\n\t2560\t2560\t\n"
    + lines((T / 60).round(6), ECG, PPG, "", sep="\t"),
    "scanner": "LogDataType = PULS\n\nACQ_TIME_TICS CHANNEL PLETH SIGNAL\n\n"
    + lines(15e6 + 400 * T, "PULS", PPG, sep=" "),
    "E4": f"{UNIX}.000000\n64.000000\n" + lines(PPG),
    "E4 with a date": "2023-11-14 10:20:30\n64.0\n" + lines(PPG),
}
WITH_A_RATE = {
    "bursts": TEXTS["bursts"],
    "renamed E4": TEXTS["E4"],
    "banner": "Booting..ok\nLED current 7.6mA\nReady\n" + lines(PPG),
    "pairs": "Starting\n" + "".join(f"IR={x}, BPM=80.00\n" for x in PPG).replace("IR", "PPG"),
    "one row": "\t".join(map(str, PPG)),
    "a counter": table({"t": ROWS, "ppg": PPG}),
    "ticks": table({"ticks": 512 * ROWS, "ppg": PPG}),
    "an epoch alone": table({"epoch": ROWS // 128, "ppg": PPG}),
}


@pytest.mark.parametrize(("name", "fs"), [*((name, None) for name in TEXTS), *((name, FS) for name in WITH_A_RATE)])
def test_text(name, fs, tmp_path):
    (path := tmp_path / "visit.txt").write_text((WITH_A_RATE if fs else TEXTS)[name])
    assert_is_the_pulse(read(path, fs))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_encodings(encoding, tmp_path):
    (path := tmp_path / "a.csv").write_text(table({"Zeit [µs]": 1e6 * T, "PPG grün": PPG}, sep=";"), encoding)
    assert_is_the_pulse(read(path))
    assert list(read(path).channels) == ["PPG grün"]


@pytest.mark.parametrize(
    "stamps", [(754000 + 1000 * T).round(3), 1000 * (UNIX + T), STAMPS], ids=["ms", "Unix", "text"]
)
@pytest.mark.parametrize("end", ["first", "last"])
def test_a_cut_line_costs_only_itself(stamps, end, tmp_path):
    header, *rows = table({"time": stamps, "ppg": PPG}).splitlines()
    rows = [rows[0][4:], *rows[1:]] if end == "first" else [*rows[:-1], rows[-1][:3]]
    (path := tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    assert_is_the_pulse(read(path), lost=1)


def test_hours_and_minutes():
    long = resample(PERSON["ppg_wrist"].values, 250, FS, 480 * FS)
    stamps = (pd.Timestamp("2026-03-04 23:56:20") + pd.to_timedelta(np.arange(len(long)) / FS, "s")).strftime("%H:%M")
    assert_is_the_pulse(read(pd.DataFrame({"time": stamps, "ppg": long})), long)


def test_a_lost_packet_among_bursts_stays_a_gap():
    kept = (ROWS < 1200) | (ROWS >= 1320)
    ppg = read(pd.DataFrame({"time": bursts(12)[kept], "ppg": PPG[kept]})).pick("ppg")
    assert (
        abs(np.isnan(ppg.values).sum() - 120) <= 1 and np.corrcoef(ppg.values[1330:2500], PPG[1330:2500])[0, 1] > 0.99
    )


def test_the_user_overrules_the_clock():
    frame = pd.DataFrame({"time": T / 2, "timer": 1000 * T, "n": 400 * T, "ppg": PPG})
    with pytest.raises(InputError, match=r"128 Hz.*64 Hz.*--channel time=NAME"):
        read(frame)
    with pytest.raises(InputError, match=r"ticks of unknown length.*time_unit"):
        read(frame[["n", "ppg"]].rename(columns={"n": "ticks"}))
    for fs, channels in (
        (None, {"time": "timer"}),
        (None, {"time": "n", "time_unit": "2.5ms"}),
        (64, {"time": "none"}),
    ):
        assert_is_the_pulse(read(frame, fs, channels))


def test_names_and_roles():
    columns = {"time": T, "lead_off": ROWS % 2, "ECGBIT": ECG, "PPG (green)": PPG, "PPG (red)": -PPG}
    recording = read(pd.DataFrame(columns), channels={"ppg": "PPG (green)"})
    assert_is_the_pulse(recording)
    assert recording.pick("ecg") is recording["ECGBIT"] and "PPG (red)" in recording.channels
    assert_is_the_pulse(read(pd.DataFrame({"time": T, "IR (counts)": PPG, "x": ECG}), channels={"ppg": "IR (counts)"}))


@pytest.mark.parametrize(
    "variables",
    [
        {"wrist": {"ppg": PPG, "fs": 64}, "imu": {"acc": np.ones((4000, 3)), "fs": 100}},
        {"ppg": {"signal": PPG, "fs": 64}, "resp": {"signal": np.sin(T[::4]), "fs": 16}},
        {"study": {"visit": {"sensor": {"pleth": PPG, "time": T}, "notes": "none"}}},
        {"signal": {"pleth": {"y": PPG}, "co2": {"y": ECG}}, "param": {"samplingrate": {"pleth": 64, "co2": 300}}},
        {"ppg": PPG, "fs_ppg": 64, "ecg": ECG, "fs": 250},
    ],
)
@pytest.mark.parametrize("version", ["5", "7.3"])
def test_matlab_structs(variables, version, tmp_path):
    def store(group, variables):
        for name, value in variables.items():
            if isinstance(value, dict):
                store(group.create_group(name), value)
                group[name].attrs["MATLAB_class"] = np.bytes_("struct")
            elif not isinstance(value, str):
                group[name] = np.atleast_2d(np.asarray(value, float).T)
                group[name].attrs["MATLAB_class"] = np.bytes_("double")

    path = tmp_path / "a.mat"
    if version == "5":
        savemat(path, variables)
    else:
        with h5py.File(path, "w", userblock_size=512) as file:
            store(file, variables)
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")
    assert_is_the_pulse(read(path))


def test_two_rates_that_tie_are_refused():
    with pytest.raises(InputError, match=r"fs = 64 and srate = 100"):
        read({"ppg": PPG, "fs": 64, "srate": 100})


def test_npy_and_bids(tmp_path):
    np.save(tmp_path / "a.npy", PPG)
    assert_is_the_pulse(read(tmp_path / "a.npy", FS))
    (func := tmp_path / "study/sub-01/func").mkdir(parents=True)
    (path := func / "sub-01_task-rest_physio.tsv.gz").write_bytes(gzip.compress(lines(ECG, PPG, sep="\t").encode()))
    with pytest.raises(InputError, match="JSON sidecar"):
        read(path)
    about = {"SamplingFrequency": FS, "StartTime": -4.5, "Columns": ["respiratory", "cardiac"]}
    (tmp_path / "study/task-rest_physio.json").write_text(json.dumps(about))
    assert_is_the_pulse(read(tmp_path / "study"))


def test_xdf(tmp_path):
    def chunk(tag, content):
        return b"\x04" + struct.pack("<IH", len(content) + 2, tag) + content

    def stream(number, kind, values):
        head = f"<info><name>band</name><type>{kind}</type><channel_count>1</channel_count><desc/>"
        head += f"<nominal_srate>{FS}</nominal_srate><channel_format>float32</channel_format></info>"
        samples = b"".join(struct.pack("<Bdf", 8, 900 + t, x) for t, x in zip(T, values, strict=True))
        key = struct.pack("<I", number)
        return chunk(2, key + head.encode()) + chunk(3, key + struct.pack("<BI", 4, len(T)) + samples)

    content = chunk(1, b"<info><version>1.0</version></info>") + stream(1, "ECG", ECG) + stream(2, "PPG", PPG)
    (path := tmp_path / "a.xdf").write_bytes(b"XDF:" + content)
    assert_is_the_pulse(read(path))


def test_a_device_s_other_files_belong_to_its_recording(tmp_path):
    for name in ("polar", "e4"):
        (tmp_path / name).mkdir()
    phone = MOMENTS.strftime("%Y-%m-%dT%H:%M:%S.%f")
    ppg = {"Phone timestamp": phone, "sensor timestamp [ns]": 6 * 10**17 + (T * 1e9).astype(int), "channel 0": PPG}
    (tmp_path / "polar/Sense_PPG.txt").write_text(table(ppg, sep=";"))
    (tmp_path / "polar/Sense_HR.txt").write_text(table({"Phone timestamp": phone[::64], "HR [bpm]": 70}, sep=";"))
    (tmp_path / "e4/P1_BVP.csv").write_text(TEXTS["E4"])
    (tmp_path / "e4/P1_ACC.csv").write_text(f"{UNIX}.0, {UNIX}.0, {UNIX}.0\n32.0, 32.0, 32.0\n" + "0,0,64\n" * 1280)
    assert [path.name for path in recordings_in(tmp_path)] == ["P1_BVP.csv", "Sense_PPG.txt"]
    assert_is_the_pulse(read(tmp_path / "polar"))
    assert read(tmp_path / "e4").pick("acc_z").values[0] == 1


@pytest.mark.parametrize(
    ("text", "cause"), [("5120,0,3,PI,1,100,14,15,16\n" * 9, "EmotiBit"), ('{"ppg": [1]}\n' * 9, "JSON")]
)
def test_what_is_no_table_is_named(text, cause, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("late", [1, 1280], ids=["one stamp", "half of them"])
def test_cost_follows_the_samples_and_not_the_gaps(model, late, tmp_path):
    stamps = T + 13 * 86400 * (len(T) - late <= ROWS)
    (tmp_path / "a.csv").write_text(table({"time": stamps, "ppg": PPG}))
    tracemalloc.start()
    model.translate(tmp_path / "a.csv").save(tmp_path / "out.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    beats, truth = pd.read_csv(tmp_path / "out.beats.csv"), PERSON.events["beats"]
    truth = truth[truth < 40] + 13 * 86400 * (truth[truth < 40] > 40 - late / FS - 0.2)
    assert peak < 1e8 and len(pd.read_csv(tmp_path / "out.csv")) <= 40 * 125 + 2
    assert f1(beats["time_s"].to_numpy(), truth, 0.1) > 0.95 and beats["interval_s"].max() < 2


def test_a_cut_recording_is_not_padded_from_zero(model):
    result = model.translate(PERSON.between(400, 460))
    truth = PERSON.between(400, 460).events["beats"]
    assert result.coverage > 0.99 and result.to_frame()["time_s"].iloc[[0, -1]].round().tolist() == [400, 460]
    assert f1(result.beats["time_s"].to_numpy(), truth, 0.1) > 0.98 and result.plot().axes[2].get_xlim() == (400, 460)


def random_file(rng, path):
    """One known pulse under a random layout, clock, unit, packeting and extra columns."""
    fs = rng.choice([25, 50, 51.2, 64, 100, 128, 135, 250])
    rows = np.arange(int(40 * fs))
    t, size = rows / fs, rng.integers(2, fs)
    delay = rng.exponential(0.008, len(t))[rows // size]
    arrival = (rows // size + 1) * size / fs + delay + rows % size * 3e-5
    t = [t, t, arrival, rows // size * size / fs, t + delay, t + rng.normal(0, 0.1 / fs, len(t))][rng.integers(6)]
    unit, scale = [("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9), ("min", 1 / 60)][rng.integers(5)]
    name = rng.choice(["time", "Timestamp", "t", "timer", "Elapsed time"])
    if rng.random() < 0.3:
        form = rng.choice(["%Y-%m-%dT%H:%M:%S.%f", "%d/%m/%Y %H:%M:%S.%f", "%H:%M:%S.%f", "%I:%M:%S.%f %p"])
        stamps = (MOMENTS[0] + pd.to_timedelta(t, "s")).strftime(str(form))
    else:
        stamps = (t + rng.choice([0, 754.3, UNIX * (unit != "min")])) * scale
        name += rng.choice([f" ({unit})", f"_{unit}", *[""] * (unit != "min")])
    stamps = pd.Series(stamps).where(rows % rng.choice([1, 1, 1, 10]) == 0)
    extras = {
        "epoch": rows // int(5 * fs),
        "sample": rows,
        "lead_off": rows % 2,
        "fw": "2.10.1",
        "ok": True,
        "who": "Zoë",
    }
    extras |= {
        "battery": 100 - rows // 300,
        "temp": 31 + rows * 1e-4,
        "date": "2026-03-04",
        "packet": rows // size % 256,
    }
    ppg = rng.choice([-400, 1, 900]) * resample(PERSON["ppg_wrist"].values, 250, fs, len(t)) + rng.choice([0, 9e4])
    columns = {name: stamps, rng.choice(["ppg", "PLETH", "BVP [a.u.]"]): ppg}
    frame = pd.DataFrame(columns | {key: value for key, value in extras.items() if rng.random() < 0.3})
    sep, decimal = [",.", ";,", "\t.", ";."][rng.integers(4)]
    text = frame[rng.permutation(frame.columns)].to_csv(index=False, sep=sep, decimal=decimal)
    path.write_text(rng.choice(["", "Pilot study\n\n"]) + text, str(rng.choice(["utf-8", "utf-16", "cp1252"])))
    return rng.choice([None, fs])


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_gives_the_same_beats_or_a_reason(model, seed, tmp_path):
    rng, refused = np.random.default_rng(seed), 0
    truth = model.translate(PPG, fs=FS).beats["time_s"].to_numpy()
    for _ in range(25):
        fs = random_file(rng, path := tmp_path / "a.csv")
        try:
            found = model.translate(path, fs=fs).beats["time_s"].to_numpy()
        except InputError as error:
            assert "--" in str(error) or "Row" in str(error)
            refused += 1
        else:
            assert f1(found, truth, 0.04) > 0.97, path.read_bytes()[:300]
    assert refused <= 2


def mangled(rng, content):
    """A file with a few of its bytes, lines or cells changed."""
    content = bytearray(content[: rng.choice([60, 600, 20000])])
    junk = [
        b"\n",
        b",",
        b'"',
        b"'",
        b"\t",
        b";",
        b"1e308",
        b"-",
        b"nan",
        b"inf",
        b":",
        b"\xff",
        b"\r",
        b"9" * 30,
        b"=",
        b" ",
    ]
    for _ in range(rng.integers(1, 6)):
        at = int(rng.integers(len(content) + 1) * rng.choice([1, 0.02]))
        content[at : at + rng.choice([0, 1, 7, 40])] = [b"", *junk][rng.integers(len(junk) + 1)] * int(
            rng.choice([1, 1, 50])
        )
    return bytes(content)


def fuzz(seed, count, folder):
    """Only an InputError may come out, and it must be one that we raised on purpose or that a library explains."""
    rng, seeds = np.random.default_rng(seed), [text.encode() for text in (*TEXTS.values(), *WITH_A_RATE.values())]
    for _ in range(count):
        (path := folder / "fuzzed.csv").write_bytes(mangled(rng, seeds[rng.integers(len(seeds))]))
        try:
            recording = read(path, rng.choice([None, FS]))
        except InputError as error:
            assert not isinstance(error.__cause__, MemoryError), path.read_bytes()[:300]
        else:
            assert all(len(channel.values) < 10**7 and channel.fs > 0 for channel in recording.channels.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mangled_files_give_only_input_errors(tmp_path):
    fuzz(0, 400, tmp_path)


def test_the_awkward_files(real):
    folder = real("../awkward")
    for case in pd.read_csv(folder / "expected.csv", dtype={"options": str}).itertuples():
        words = shlex.split(case.options if isinstance(case.options, str) else "")
        options = list(zip(words[::2], words[1::2], strict=True))
        fs = next((float(value) for name, value in options if name == "--fs"), None)
        channels = pairs([value for name, value in options if name == "--channel"])
        if case.expected.startswith("error"):
            with pytest.raises(InputError, match=case.expected.partition(":")[2]):
                read(folder / case.file, fs, channels)
            continue
        beats = physiolab.translate(folder / case.file, fs=fs, channels=channels).beats
        assert abs(len(beats) - case.n_beats) <= 2, case.case
        assert not len(beats) or abs(60 / beats["interval_s"].mean() - case.mean_hr_bpm) < 1, case.case


def test_frames_that_are_lost_one_at_a_time_do_not_move_the_rest():
    rng = np.random.default_rng(0)
    t = np.flatnonzero(rng.random(3000) > 0.15 * (np.arange(3000) // 300 % 2)) / 30
    stamps = np.maximum.accumulate(t + rng.exponential(0.012, len(t))).round(3)
    ppg = read({"time": stamps, "ppg": t}).pick("ppg")  # each sample holds its true time
    assert np.nanstd(ppg.values - ppg.times) < 0.03
