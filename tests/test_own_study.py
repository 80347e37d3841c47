import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import physiolab
from physiolab.data.simulate import simulate
from physiolab.evaluation.metrics import f1
from physiolab.evaluation.scores import read_scores
from physiolab.experiments.manifest import find_dataset
from physiolab.files.studies import read_rows
from physiolab.signals.beats import r_peaks
from physiolab.signals.recording import Recording


@pytest.fixture
def files(save, tmp_path):
    for k in range(3):
        person = simulate(700 + k, 60, motion=0)
        save(tmp_path / f"p{k}.csv", person, green="ppg_wrist", finger="ppg_finger", buzz="scg_apex", copy="ppg_wrist")
        save(tmp_path / f"e{k}.csv", Recording({"ecg": person["ecg"].between(5, 60).delayed(-5)}), lead="ecg")
    return tmp_path


def test_any_two_channels_give_folds_a_safe_report_and_a_model(cli, files):
    rows = [f"{name},p{k}.csv,buzz,finger" for k, name in enumerate(["<b>", "=1+1", "01"])]
    (files / "study.csv").write_text("\n".join(["subject,file,source,target", *rows]))
    cli("run --dataset study.csv --method direct --steps 20 --jobs 1 --no-notebooks --out run")
    cli("report run")
    page = (files / "run/report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and 'src="http' not in page
    assert set(pd.read_csv("run/scores.csv", dtype=str)["subject"]) == {"<b>", "'=1+1", "01"}
    assert {"summary.csv", "summary.tex", "paired_tests.csv"} <= {
        path.name for path in (files / "run/tables").iterdir()
    }
    cli("train study.csv --steps 20 --no-folds --out model.safetensors")
    assert physiolab.translate("p0.csv", "model.safetensors").coverage > 0.9


def test_fine_tuning_across_two_devices_is_labelled(cli, files):
    rows = [f"S{k};p{k}.csv;green;e{k}.csv" for k in range(3)]
    (files / "study.csv").write_text("\n".join(["My study", "", "Subject;File;Source;Target file", *rows, ";;;"]))
    cli("train study.csv --init ppg2ecg --steps 5 --folds 0 --jobs 1 --out model.safetensors")
    scores = read_scores("model.run/scores.csv")
    assert scores["aligned_on_target"].all() and {"flat", "template", "oracle", "ppg-rate"} < set(scores["method"])
    assert scores.query("method == 'beats-first'")["f1_100ms"].min() > 0.9
    assert "help of the test target" in (files / "model.run/report.html").read_text()
    assert len(physiolab.translate("p0.csv", "model.safetensors").beats) > 50


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("A,p0.csv,green,finger\nB,excerpt.csv,green,finger", "row 3 holds the same recording"),
        ("A,p0.csv,green,green", "also an input"),
        ("A,p0.csv,green,copy", "also an input"),
        ("A,p0.csv,green,toe", "row 2: Unknown channel 'toe'"),
        ("A,absent.csv,green,finger", "no such file"),
        ("A,p0.csv,green,finger\nB,p1.csv,green,finger", "Too few subjects"),
        ("a,p0.csv,green,finger\nA,p1.csv,green,finger", "letter case"),
        (",p0.csv,green,finger", "needs subject, file"),
    ],
)
def test_bad_manifests_are_refused(cli, files, rows, message):
    (pd.read_csv("p0.csv")[1234:] * [1, 1000, 1, 1, 1]).to_csv("excerpt.csv", index=False)
    (files / "study.csv").write_text(f"subject,file,source,target\n{rows}")
    with pytest.raises(SystemExit, match=message):
        cli("train study.csv --out model.safetensors")
    assert not list(files.glob("model*"))


@pytest.mark.parametrize("rows", ["subject,file\nA,a.npz", "subject,file,target_file\nA,a.npz,a.npz"])
def test_an_ecg_seconds_off_its_pulse_is_aligned_and_labelled(person, rows, tmp_path):
    np.savez(tmp_path / "a.npz", fs=250, ppg=person["ppg_wrist"].values, ecg=np.roll(person["ecg"].values, 1100))
    (path := tmp_path / "study.csv").write_text(rows)
    assert find_dataset(str(path)).windows("ecg").aligned
    [recording] = find_dataset(str(path)).recordings("ecg")
    ecg = recording["target"]
    assert f1(ecg.start + r_peaks(ecg.values, ecg.fs), person.events["beats"], 0.1) > 0.95


def test_a_file_that_cannot_be_paired_is_named_and_the_rest_train(cli, capsys, tmp_path):
    people = [simulate(720 + k, 60, motion=0) for k in range(5)]
    for k, person in enumerate(people):
        ppg = np.random.default_rng(0).normal(size=15000) if k == 3 else person["ppg_wrist"].values
        np.savez(f"{k}.npz", fs=250, ppg=ppg, ecg=people[0 if k == 4 else k]["ecg"].values)
    (tmp_path / "study.csv").write_text("subject,file\n" + "".join(f"P{k},{k}.npz\n" for k in range(5)))
    cli("train study.csv --method unet --steps 2 --split loso --folds 1 --jobs 1 --out model.safetensors")
    assert set(read_scores("model.run/scores.csv")["subject"]) == {"P1"}
    page = (tmp_path / "model.run/report.html").read_text()
    assert "3.npz (row 5): The PPG has clear beats for only 0%" in page and "4.npz (row 6): Both are clear" in page


def test_a_manifest_with_a_misspelt_column_is_refused(tmp_path):
    (tmp_path / "study.csv").write_text("subject,file,sauce\nA,a.csv,ppg")
    with pytest.raises(physiolab.InputError, match=r"'sauce'.*source"):
        read_rows(tmp_path / "study.csv")


def test_fine_tuning_refuses_test_people_whom_the_weights_have_met(cli):
    cli("train simulated --task pulse --method direct --steps 2 --no-folds --out met.safetensors")
    with pytest.raises(SystemExit, match="would leak"):
        cli("run --dataset simulated --task pulse --init met.safetensors --out run")


def test_inspect_reports_rate_gaps_and_quality(cli, save, person, tmp_path):
    noise = replace(person["ecg"], values=np.random.default_rng(0).normal(size=45000))
    save("a.csv", Recording({"p": person["ppg_wrist"], "e": noise}), **{"ppg $^$": "p", "ecg": "e"})
    pd.read_csv("a.csv").drop(range(1000, 1500)).to_csv("a.csv", index=False)

    ppg, ecg = json.loads(cli("inspect a.csv --json")).values()
    assert (round(ppg["rate_hz"]), ppg["gaps"], round(ppg["missing_s"], 2)) == (250, 1, 2)
    assert ecg["quality"] < 0.3 < 0.5 < ppg["quality"] and (tmp_path / "a.inspect.png").exists()
