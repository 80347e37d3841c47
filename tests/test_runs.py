import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import papermill
import psutil
import pytest

import physiolab
from physiolab.evaluation.scores import read_scores
from physiolab.experiments import runner
from physiolab.experiments.experiment import Experiment
from physiolab.training.checkpoint import stored_recipe
from physiolab.training.migrations import recipe_from_format_1

QUICK = "run --dataset simulated --task pulse --method cylinder --steps 16 --set steps=2"


def test_a_run_leaves_notebooks_resumes_and_does_not_depend_on_jobs(cli, tmp_path):
    cli(f"{QUICK} --folds 0,1 --jobs 2 --out a")
    cli(f"{QUICK} --folds 0,1 --jobs 1 --no-notebooks --out b")
    fold = tmp_path / "a/simulated-pulse/cylinder/fold-1"
    assert {"model.safetensors", "predictions.npz"} < {path.name for path in fold.iterdir()}
    assert (fold / "fold.ipynb").read_text().count("image/png") >= 3
    scores = read_scores("a/scores.csv")
    pd.testing.assert_frame_equal(scores, read_scores("b/scores.csv"), check_exact=True)
    assert set(scores["method"]) == {"cylinder", "source", "flat", "linear"}
    assert list(scores)[:7] == ["dataset", "task", "protocol", "method", "fold", "subject", "windows"]

    stamps = {path: path.stat().st_mtime_ns for path in fold.iterdir()}
    cli(f"{QUICK} --folds 0,1 --out a")
    with pytest.raises(SystemExit, match=r"different settings \(seed\)"):
        cli(f"{QUICK} --folds 0,1 --seed 1 --out a")
    assert stamps == {path: path.stat().st_mtime_ns for path in fold.iterdir()}


def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown parameter 'metod'"):
        papermill.execute_notebook(
            runner.FOLD_NOTEBOOK, tmp_path / "out.ipynb", {"metod": "direct"}, progress_bar=False
        )


@pytest.mark.parametrize(
    ("option", "choice"),
    [
        ("--dataset troyka", "troika"),
        ("--method cilinder", "hilbert-naive"),
        ("--folds 9", "0, 1, 2, 3"),
        ("--task eeg", "pulse"),
        ("--size huge", "paper"),
        ("--set speed=1", "solver"),
        ("--set solver=rk4", "heun"),
        ("--device tpu", "cpu"),
        ("--split random", "loso"),
    ],
)
def test_an_unknown_name_lists_the_choices(cli, tmp_path, option, choice):
    with pytest.raises(SystemExit, match=f"^Error: Unknown .*Choose from: .*{choice}"):
        cli(f"{QUICK} --out a {option}")
    assert not list(tmp_path.iterdir())


def test_settings_that_build_no_network_are_refused(cli):
    with pytest.raises(SystemExit, match=r"widths.*Check --set"):
        cli(f"{QUICK} --out a --set", "network={}")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--method cylinder --steps 5 --set training.epochs=5", "length of training once"),
        ("--method cylinder --set training.steps=5 --set training.epochs=5", "either steps or epochs"),
        ("--method cylinder --set training.steps=0", "train for 0 steps"),
        ("--method cylinder-endpoint --probe steps=4", "needs a method with a solver"),
        ("--method cylinder --set stft_weight=0.1", "needs geometry=line"),
        ("--method cylinder --set training.hold=1", "hold takes 0 to"),
        ("--method cylinder --set context=2048", "context takes 0 to 1024"),
        ("--method cylinder --set decimate=7", "must divide"),
        ("--method cylinder --set crop=9999", "crop takes 0 to"),
        ("--method direct --set inputs=9", "inputs takes 1 to 2"),
        ("--method direct --set dropout=1", "dropout takes"),
        ("--method cylinder-endpoint --set views=0", "views takes"),
        ("--method direct --set remix=100", "augmented by remix alone"),
        ("--method direct --set training.optimiser=sgd", "Choose from: muon"),
    ],
)
def test_settings_are_checked_before_any_training(cli, tmp_path, options, cause):
    with pytest.raises(SystemExit, match=cause):
        cli(f"run --dataset simulated --task pulse --out a {options}")
    assert not list(tmp_path.iterdir())


def test_epochs_replace_the_steps_of_a_preset(cli):
    line = "run --dataset simulated --task pulse --method direct --folds 0 --no-notebooks --jobs 1 --out a"
    cli(f"{line} --set training.epochs=2")
    windows = len(Experiment("simulated", "direct", "pulse").resolved().parts()[0])
    assert pd.read_csv("a/simulated-pulse/direct/fold-0/history.csv")["step"].max() == 2 * -(-windows // 32)


def test_a_failed_fold_keeps_the_others(cli, tmp_path):
    broken = tmp_path / "a/simulated-pulse/cylinder/fold-0/model.safetensors"
    broken.parent.mkdir(parents=True)
    broken.write_text("damaged")
    with pytest.raises(SystemExit, match="1 of 8 folds failed"):
        cli(f"{QUICK} --folds 0,1 --jobs 1 --no-notebooks --out a")
    assert set(read_scores("a/scores.csv").query("method == 'cylinder'")["fold"]) == {1}


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_a_cluster_that_loses_a_worker_gives_the_same_scores(tmp_path):
    from distributed import Client

    def dask(role, *more):
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        words = [Path(sys.executable).with_name("dask"), role, "--scheduler-file", tmp_path / "at.json", *loopback]
        return subprocess.Popen([*words, *more], cwd=tmp_path, stderr=subprocess.DEVNULL)

    (tmp_path / "mine.py").write_text(
        "import os, time\n"
        "from physiolab.training.presets import recipes\n"
        "base = recipes('pulse')['direct']\n"
        "class Own(base.kind):\n"
        "    def draw(self, examples, size, progress, generator):\n"
        f"        while 0.5 < progress < 1 and os.path.exists({str(tmp_path / 'hold')!r}):\n"
        "            time.sleep(0.05)\n"
        "        return super().draw(examples, size, progress, generator)\n"
        "mine = type(base)(Own, base.settings, base.training)"
    )
    experiments = runner.plan(Experiment("simulated", f"{tmp_path}/mine.py:mine", "pulse", steps=24), folds=["0", "1"])
    cluster = [dask("scheduler", "--port", "0"), *(dask("worker", "--nthreads", "1", "--no-nanny") for _ in range(2))]
    try:
        expected = runner.run(experiments, tmp_path / "local", jobs=1, notebooks=False, progress=False)
        with Client(scheduler_file=tmp_path / "at.json") as client, ThreadPoolExecutor() as background:
            client.wait_for_workers(2, timeout=180)
            pids, address = client.run(os.getpid), client.scheduler.address
            (tmp_path / "hold").touch()  # both folds wait half-way, until a worker has been killed
            running = background.submit(runner.run, experiments, tmp_path / "far", 0, address, "cpu", False, False)
            try:
                wait_for(lambda: len(list(tmp_path.glob("far/*/mine/*/resume.safetensors"))) == 2)
                psutil.Process(next(iter(pids.values()))).kill()
                assert not list(tmp_path.glob("far/*/mine/*/scores.csv"))
            finally:
                (tmp_path / "hold").unlink()
            pd.testing.assert_frame_equal(running.result(180), expected)
    finally:
        for process in cluster:
            process.kill()
            process.wait()


def test_format_1_files_still_open(cli, person, tmp_path):
    stored = Path(__file__).parent / "format1"
    shutil.copytree(stored / "run", tmp_path / "run")
    cli("report run")
    assert "cylinder" in (tmp_path / "run/report.html").read_text()
    for record in tmp_path.glob("run/*/*/*/experiment.json"):
        old = json.loads(record.read_text())
        assert recipe_from_format_1(old["recipe"]) == stored_recipe(Experiment(**old["experiment"]).recipe())
    for name, expected in json.loads((stored / "expected.json").read_text()).items():
        result = physiolab.translate(person, stored / name)
        assert np.abs(result.signal[5000:5250:10] - expected).max() < 0.1
