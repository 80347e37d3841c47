import json
from dataclasses import replace
from pathlib import Path

import edfio
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from scipy import signal

import physiolab
from physiolab import InputError
from physiolab.data.simulate import simulate
from physiolab.evaluation.metrics import f1
from physiolab.inference.model import Model
from physiolab.methods.beats_first import method as beats_first
from physiolab.methods.beats_first import tracking
from physiolab.signals.beats import nearest, r_peaks
from physiolab.signals.filters import condition, resample
from physiolab.signals.recording import Recording
from physiolab.storage import locate_model


def times(result):
    return result.beats["time_s"].to_numpy()


@pytest.fixture(scope="module")
def clean(model, person):
    return model.translate(person["ppg_wrist"].values, fs=250)


@pytest.mark.parametrize(("fs", "gain"), [(25, 1), (54.75, 1000), (64, -1), (1000, -1000)])
def test_rate_gain_offset_and_sign_do_not_change_the_beats(model, person, clean, fs, gain):
    ppg = gain * resample(person["ppg_wrist"].values, 250, fs, int(180 * fs)) + 5e4
    assert f1(times(model.translate(ppg, fs=fs)), times(clean), 0.02) >= 0.98


def test_a_few_missing_samples_change_nothing(model, person, clean):
    ppg = person["ppg_wrist"].values.copy()
    ppg[[5000, 9000, 9001, 9002]] = np.nan
    result = model.translate(ppg, fs=250)
    assert result.coverage == clean.coverage > 0.99 and np.abs(times(result) - times(clean)).max() < 0.004


def as_it_is(name):
    """A bundled model that translates without calibration."""
    return Model(replace(physiolab.load_model(name).checkpoint, personal=False))


@pytest.mark.parametrize("name", ["ppg2ecg", "pulse", "scg"])
@pytest.mark.parametrize("trouble", ["gap", "flat", "saturated", "white noise", "drifting noise"])
def test_no_signal_is_invented_and_the_rest_stays_on_its_clock(person, name, trouble):
    x = person["scg_apex" if name == "scg" else "ppg_wrist"].values
    noise, spoilt = np.random.default_rng(0).normal(size=10000), x.copy()
    fills = {"gap": np.nan, "flat": 0, "saturated": 50, "white noise": noise, "drifting noise": noise.cumsum() / 20}
    spoilt[60 * 250 : 100 * 250] = fills[trouble]
    before, after = (
        physiolab.translate({"x": v}, as_it_is(name), fs=250, channels={"source": "x"}) for v in (x, spoilt)
    )
    t = before.to_frame()["time_s"].to_numpy()
    inside, far = (t > 68) & (t < 92), (t < 45) | (t > 115)
    assert np.isnan(after.signal[inside]).all() and not after.confidence[inside].any()
    assert np.nanmean(np.abs(after.signal - before.signal)[far]) < 0.01 and np.isfinite(after.signal[far]).mean() > 0.99
    assert not after.beats["interval_s"].max() > 3


@pytest.mark.parametrize("values", [np.zeros(2000), np.random.default_rng(0).normal(size=20000)], ids=["flat", "noise"])
def test_a_recording_without_a_pulse_is_empty_throughout(model, values, tmp_path):
    model.translate(values, fs=64).save(tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["ecg"].isna().all() and pd.read_csv(tmp_path / "out.beats.csv").empty


def test_heavy_motion_lowers_confidence(model, person, clean):
    shake = signal.sosfiltfilt(
        signal.butter(2, (0.5, 4), "band", fs=250, output="sos"), np.random.default_rng(0).normal(size=45000)
    )
    ppg = person["ppg_wrist"].values
    assert (
        model.translate(ppg + shake * ppg.std() / shake.std(), fs=250).confidence.mean()
        < clean.confidence.mean() - 0.05
    )


@pytest.mark.parametrize("name", ["ppg2ecg", "pulse"])
def test_any_length_is_covered_or_the_minimum_is_named(person, name):
    ppg = person["ppg_wrist"].values
    for samples in (1502, 4334):
        result = physiolab.translate(ppg[:samples], name, fs=250)
        assert len(result.signal) == samples // 2 and result.coverage == 1
    with pytest.raises(InputError, match="at least 4 s"):
        physiolab.translate(ppg[:500], name, fs=250)


def test_pieces_join_without_a_seam(model, person, clean, monkeypatch):
    monkeypatch.setattr(tracking, "PIECE", 1024)
    monkeypatch.setattr(beats_first, "PIECE", 2048)
    result = model.translate(person["ppg_wrist"].values, fs=250)
    assert np.abs(times(result) - times(clean)).max() < 5e-4 and np.nanmax(np.abs(result.signal - clean.signal)) < 0.1


def test_the_drawn_ecg_has_its_peaks_at_the_listed_beats(clean):
    assert f1(r_peaks(clean.signal, 125), times(clean), 0.012) > 0.99


def test_early_beats_stay_early(model):
    person = simulate(501, 240, ectopic_rate=0.1, motion=0)
    truth, found = person.events["beats"], times(model.calibrate(person).translate(person))
    intervals = np.diff(truth)
    early = truth[1:][intervals < 0.82 * np.median(intervals)]
    assert len(early) > 15 and np.mean(np.abs(nearest(early, found) - early) < 0.04) > 0.9


@pytest.mark.parametrize(("latency", "sign"), [(0, 1), (0.95, 1), (-0.95, -1)])
def test_calibration_copes_with_latency_and_an_inverted_ecg(model, person, latency, sign):
    ecg = replace(person["ecg"], values=sign * person["ecg"].values).delayed(max(0, -latency))
    paired = Recording({"ppg": person["ppg_wrist"].delayed(max(0, latency)), "ecg": ecg})
    result = model.calibrate(paired).translate(paired)
    truth = condition(ecg.values, 250, 125, len(result.signal), ecg.start, (0.5, 40))
    assert np.corrcoef(result.signal[8000:22000], truth[8000:22000])[0, 1] > 0.75
    assert not model.checkpoint.method.array("personal").any()


def test_an_ecg_that_is_seconds_off_in_the_same_file_is_aligned(model, person):
    merged = Recording({"ppg": person["ppg_wrist"], "ecg": person["ecg"].delayed(4.4)})
    for reference in (None, merged):
        own = model.calibrate(merged, reference=reference)
        assert f1(times(own.translate(person)), person.events["beats"], 0.1) > 0.98


@pytest.mark.parametrize("seed", range(3))
def test_calibration_refuses_another_heart(model, person, seed):
    with pytest.raises(InputError, match="same heart"):
        model.calibrate(Recording({"ppg": person["ppg_wrist"], "ecg": simulate(seed, 60)["ecg"]}))


def test_calibrating_a_cross_site_model_helps(person):
    roles, general = {"source": "scg_apex", "target": "scg_sternum"}, physiolab.load_model("scg")
    truth = condition(person["scg_sternum"].values, 250, 125, 180 * 125, band=(2, 39))[8000:]
    r = [
        np.corrcoef(np.nan_to_num(m.translate(person, channels=roles).signal[8000:]), truth)[0, 1]
        for m in (as_it_is("scg"), general.calibrate(person, channels=roles))
    ]
    assert r[1] > max(r[0], 0.7)


def test_calibrate_then_translate_on_the_command_line(cli, save, person):
    save("wrist.csv", person, ppg="ppg_wrist")
    save("chest.csv", person.between(12.3, 180), ecg="ecg")
    cli("calibrate wrist.csv --reference chest.csv --out me.safetensors")
    cli("translate wrist.csv --model me.safetensors --out out.csv")
    table = pd.read_csv("out.csv")
    assert list(table)[:3] == ["time_s", "ecg", "confidence"] and table["confidence"].between(0, 1).all()
    assert f1(pd.read_csv("out.beats.csv")["time_s"].to_numpy(), person.events["beats"], 0.1) > 0.98


def test_every_output_format_opens_and_says_that_it_is_reconstructed(clean, tmp_path):
    gapped = replace(clean, signal=np.where(np.arange(len(clean.signal)) // 500 == 3, np.nan, clean.signal))
    for extension in ("csv", "parquet", "edf", "hea"):
        gapped.save(path := tmp_path / f"{extension}.{extension}")
        again = physiolab.read(path)["ecg"]
        expected = np.nan_to_num(gapped.signal) if extension == "edf" else gapped.signal
        assert again.fs == 125 and np.allclose(again.values, expected, atol=1e-3, equal_nan=True)
        assert b"reconstructed" in path.read_bytes().lower()
    assert "no usable input" in [note.text for note in edfio.read_edf(tmp_path / "edf.edf").annotations]


def test_a_folder_resumes_and_refuses_other_settings(cli, save, person, tmp_path):
    (tmp_path / "raw" / "day2").mkdir(parents=True)
    save("raw/a.csv", person.between(0, 20), ppg="ppg_wrist")
    (tmp_path / "raw/day2/b.csv").write_text("broken")
    with pytest.raises(SystemExit, match="1 of 2 recordings failed"):
        cli("translate raw --out out")
    stamp = (tmp_path / "out/a.csv").stat().st_mtime_ns
    save("raw/day2/b.csv", person.between(20, 40), ppg="ppg_wrist")
    cli("translate raw --out out")
    assert (tmp_path / "out/a.csv").stat().st_mtime_ns == stamp and (tmp_path / "out/day2/b.png").exists()
    with pytest.raises(SystemExit, match="other settings"):
        cli("translate raw --out out --model pulse")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("translate absent.csv --out new.csv", "no such file"),
        ("translate in.csv --out old.csv", "already exists"),
        ("translate in.csv --out in.csv --overwrite", "replace the input"),
        ("translate in.csv --out new.xls", "Choose from: .csv"),
        ("translate in.csv --out new.csv --channel ppg", "NAME=VALUE"),
        ("translate in.csv --out new.csv --channel ppg=green", "Choose from: ppg"),
        ("translate in.csv --out new.csv --model ecg", "ppg2ecg, pressure, pulse, scg"),
        ("translate in.csv --out new.csv --model cut.safetensors", "not a whole physiolab checkpoint"),
        ("translate in.csv --out new.csv --model foreign.safetensors", "not a whole physiolab checkpoint"),
        ("translate in.csv --out new.csv --model newer.safetensors", "Upgrade physiolab"),
        ("translate in.csv --out old.csv/new.csv", "Check the path"),
        ("calibrate in.csv --out me.safetensors", "No ecg channel"),
        ("calibrate in.csv --out me.safetensors --channel target=ppg --channel source=ppg", "two roles"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(cli, save, person, tmp_path, line, message):
    save("in.csv", person.between(0, 30), ppg="ppg_wrist")
    (tmp_path / "old.csv").write_text("precious")
    (tmp_path / "cut.safetensors").write_bytes(locate_model("ppg2ecg").read_bytes()[:-9])
    save_file({"w": torch.ones(1)}, "foreign.safetensors")
    save_file({"w": torch.ones(1)}, "newer.safetensors", {"physiolab": json.dumps({"format": 99})})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match=message):
        cli(line)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_folder_never_replaces_a_file_beside_its_outputs(cli, save, person, tmp_path):
    for name in ("raw", "out"):
        (tmp_path / name).mkdir()
    save("raw/a.csv", person.between(0, 10), ppg="ppg_wrist")
    (tmp_path / "out/a.png").write_text("precious")
    with pytest.raises(SystemExit, match="--overwrite"):
        cli("translate raw --out out")
    assert (tmp_path / "out/a.png").read_text() == "precious"


def test_a_full_disk_leaves_nothing(cli, save, person, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    save("in.csv", person.between(0, 10), ppg="ppg_wrist")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full)
    with pytest.raises(SystemExit, match="No space left"):
        cli("translate in.csv --out out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


@pytest.mark.parametrize("name", ["calibrated", "scg"])
def test_onnx_matches_torch(cli, model, person, name):
    import onnxruntime

    from physiolab.inference.onnx import Graph

    chosen = model.calibrate(person) if name == "calibrated" else physiolab.load_model(name)
    if name == "scg":  # tracing takes seconds for each evaluation, so keep two views and two draws of one step
        fewer = chosen.checkpoint.recipe.but(views=2, samples=2, steps=1)
        replace(chosen.checkpoint, recipe=fewer).save(Path("model.safetensors"))
        chosen = physiolab.load_model("model.safetensors")
    else:
        chosen.save("model.safetensors")
    cli("export model.safetensors --out model.onnx")
    session, graph = onnxruntime.InferenceSession("model.onnx"), Graph(chosen.method)
    inputs = graph.export.example(5)
    outputs = session.run(None, {key: x.numpy() for key, x in inputs.items()})
    assert all(
        np.abs(a - b.detach().numpy()).max() < 1e-3 for a, b in zip(outputs, graph(*inputs.values()), strict=True)
    )
    about = json.loads(session.get_modelmeta().custom_metadata_map["physiolab"])
    assert name != "calibrated" or about["template"] == chosen.checkpoint.method.array("template").tolist()
