"""Equal treatment, intervals, anyone's predictions, and reports that hide nothing."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import physiolab
from physiolab import InputError
from physiolab.data.catalogue import DATASETS, simulated_windows
from physiolab.data.folds import calibrations
from physiolab.data.simulate import simulate
from physiolab.data.tasks import TASKS
from physiolab.evaluation.scores import read_scores
from physiolab.experiments.experiment import Experiment
from physiolab.methods.classical import TAPS, Linear, MotionRate
from physiolab.signals.beats import heart_rate, pulse_peaks
from physiolab.signals.filters import condition
from physiolab.training.presets import recipes


@pytest.mark.parametrize("task", ["pulse", "scg"])
@pytest.mark.parametrize("rival", ["direct-augmented", "affine-augmented"])
def test_cross_site_rivals_get_what_ours_gets(task, rival):
    ours, theirs = (recipes(task)[name] for name in ("cylinder-bridge", rival))
    assert (ours.training, ours.adaptation, ours.augmentation) == (
        theirs.training,
        theirs.adaptation,
        theirs.augmentation,
    )
    assert ours.settings["network"] == theirs.settings["network"]


def test_the_augmented_beatflow_reads_the_second_ppg():
    windows, recipe = simulated_windows("ecg", 1, 20), recipes("ecg")["beatflow-augmented"]
    assert recipe.training.steps == recipes("ecg")["beats-first"].training.steps
    method, other = recipe.build(windows.spec), windows.x.copy()
    other[:, 7] *= -1
    assert not np.allclose(*(method.encode(method.tensor(x)) for x in (windows.x, other)))


def test_a_curriculum_without_motion_starts_on_everyone():
    windows = simulated_windows("ecg", 4, 60)
    marked = replace(
        windows,
        motion=0 * windows.motion,
        y=np.unique(windows.subject, return_inverse=True)[1][:, None, None] + 0 * windows.y,
    )
    first = recipes("ecg")["beatflow"].build(windows.spec).examples(marked)["y"][: len(windows) // 3, 0, 0]
    assert len(first.unique()) == 4


def test_the_linear_control_is_least_squares():
    windows = simulated_windows("pulse", 1, 60)
    own = Linear(windows.spec).calibrated(windows)
    shifted = [np.roll(windows.x, k * own.every, 2)[..., 1024:3072] for k in range(-(TAPS // 2), TAPS // 2 + 1)]
    design = np.stack(shifted, -1).transpose(0, 2, 1, 3).reshape(-1, 2 * TAPS)
    best = np.std(design @ np.linalg.lstsq(design, windows.target.ravel())[0] - windows.target.ravel())
    assert best <= np.std(own.predict(windows) - windows.target) < 1.15 * best


def test_the_classical_tracker_follows_runners(real):
    real("troika")
    windows = DATASETS["troika"].windows("ecg")
    rates = [heart_rate(pulse_peaks(x, 125) / 125) for x in MotionRate(windows.spec).predict(windows.inputs)]
    assert np.mean(np.abs(rates - np.array([heart_rate(b[np.isfinite(b)]) for b in windows.beats]))) < 2.5


def test_a_crowd_is_trained_plainly_by_our_flow_and_its_rivals_alike(monkeypatch):
    for crowd, stretch in ((12, 0), (13, 0.25)):  # the simulator has 12 people
        monkeypatch.setattr("physiolab.experiments.experiment.CROWD", crowd)
        methods = ("cylinder-bridge", "direct-augmented", "affine-augmented")
        [varied] = {Experiment("simulated", method, "pulse").recipe().augmentation for method in methods}
        assert varied.stretch == stretch and varied.hide_ecg


def test_challenge_folds_are_screened_and_keep_neighbours_together(real):
    real("challenge2015")
    experiment = Experiment("challenge2015", "direct", "pulse").resolved()
    assert experiment.windows().dropped["pressure outside 20-250 mmHg"] > 100
    for fold in experiment.folds().values():
        sides = [{int(name[1:4]) // 25 for name in side} for side in (fold.train, fold.validation, fold.test)]
        assert sum(map(len, sides)) == len(set().union(*sides))


def test_a_person_with_too_little_is_left_out_of_calibration():
    windows = simulated_windows("pulse", 2, 100)
    pairs, left_out = calibrations(windows.select((windows.subject == "sim00") | (windows.start < 10000)), 60)
    assert len(pairs) == 1 and "too few for a support of 60" in left_out["sim01"]


def test_a_translation_has_an_interval_that_holds(tmp_path):
    people = [simulate(800 + k, 150, motion=0) for k in range(3)]
    inside = []
    for person in people:
        roles = {"source": "ppg_wrist", "target": "ppg_finger"}
        result = physiolab.calibrate(person, "pulse", channels=roles, start=0).translate(person, channels=roles)
        truth = condition(person["ppg_finger"].values, 250, 125, 150 * 125, band=(1, 4), order=5)[9000:-500]
        table = result.to_frame()[9000:-500]
        inside.append(np.mean((table["low"] < truth / truth.std()) & (truth / truth.std() < table["high"])))
    assert np.mean(inside) > 0.85 and np.allclose(
        table["confidence"], (1 - (table["high"] - table["low"]) / 3.29).clip(0), atol=1e-3
    )
    result.save(tmp_path / "out.csv")
    assert list(pd.read_csv(tmp_path / "out.csv")) == ["time_s", "pulse", "confidence", "low", "high", "reconstructed"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    physiolab.windows("simulated", folder := tmp_path_factory.mktemp("windows"), "pulse", folds=[0, 1])
    return folder


def test_outside_predictions_get_the_scores_of_the_same_method_inside(cli, exported):
    shutil.copytree(exported, "w")
    for fold in Path("w").glob("fold-*"):
        train, test = np.load(fold / "train.npz"), np.load(fold / "test.npz")
        assert not [name for name in test if "target" in name] and not set(train["subject"]) & set(test["subject"])
        assert train["target"].shape == train["source"].shape == (len(train["subject"]), TASKS["pulse"].length)
        np.save(fold / "copy.npy", test["source"])
    cli("score w --name copy --out run --jobs 1")
    means = read_scores("run/scores.csv").groupby("method")[["rmse", "ht_dist", "dtw"]].mean()
    assert np.allclose(means.loc["copy"], means.loc["source"]) and "linear" in means.index
    assert "These are 2 of the split" in Path("run/report.html").read_text()

    np.save(fold / "copy.npy", np.where(np.arange(len(test["source"]))[:, None] < 5, np.nan, test["source"]))
    with pytest.raises(SystemExit, match="different settings"):
        cli("score w --name copy --out run --jobs 1")
    cli("score w --name copy --out run --jobs 1 --overwrite")
    assert read_scores("run/scores.csv").query("method == 'copy'")["failed"].sum() == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:-3], "every window"),
        (lambda x: x.T, "transposed"),
        (lambda x: x[:, ::4], "500 Hz"),
        (lambda x: np.pad(x, ((0, 0), (1024, 1024))), "margins"),
        (lambda x: 90 + 20 * x, "other units"),
        (lambda x: x / 1000, "other units"),
        (lambda x: x.astype(object), "no NumPy array"),
        (lambda x: x, r"no .*fold-1.mine\.npy"),
    ],
)
def test_wrong_predictions_are_explained(exported, change, message, tmp_path):
    np.save(exported / "fold-0/mine.npy", change(np.load(exported / "fold-0/test.npz")["source"]))
    with pytest.raises(InputError, match=message):
        physiolab.score(exported, "mine", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_failed_fold_stands_at_the_top_and_no_control_takes_its_place(cli):
    with pytest.raises(SystemExit, match="folds failed"):
        cli(
            "run --dataset simulated --task pulse --method direct --steps 30 --set training.lr=1e9 --folds 0",
            *["--jobs", 1, "--no-notebooks", "--out", "run"],
        )
    assert "Missing: simulated-pulse/direct, fold-0: failed. Training diverged" in cli("report run")
    page = Path("run/report.html").read_text()
    assert (
        page.index("Training diverged") < page.index("<table")
        and "the controls alone" in page
        and "Wilcoxon" not in page
    )
