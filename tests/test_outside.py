"""A method that lives outside the checkout."""

import json

import pandas as pd
import pytest
from safetensors import safe_open

import physiolab
from physiolab.evaluation.scores import read_scores
from physiolab.experiments.experiment import Experiment

CODE = """
from pathlib import Path

from torch import nn

import physiolab

Path(__file__).with_name("imported").touch()


class Filter(physiolab.Method):
    def __init__(self, spec, taps=31):
        super().__init__(spec, decimate=8)
        self.network = nn.Conv1d(spec.channels, 1, taps, padding="same")

    def loss(self, batch, generator):
        return (self.network(batch["x"]) - batch["y"]).square().mean((1, 2))

    def generate(self, x, generator):
        return self.network(x)


Short = physiolab.Recipe(Filter, {"taps": 5}, physiolab.Training(steps=7), augmentation=physiolab.Augmentation(mix=0.2))
direct = Filter
"""
RUN = "run --dataset simulated --task pulse --folds 0"


@pytest.fixture(autouse=True)
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def test_it_runs_through_papermill_jobs_report_and_translate(cli, save, person, tmp_path, mine):
    cli(f"{RUN} --method mine.py:Filter --steps 60 --set taps=41 --jobs 2 --out run")
    fold = tmp_path / "run/simulated-pulse/Filter/fold-0"
    rmse = read_scores("run/scores.csv").groupby("method")["rmse"].mean()
    assert rmse["Filter"] < rmse["source"] and pd.read_csv(fold / "history.csv")["step"].max() == 60
    assert (fold / "fold.ipynb").exists()

    (tmp_path / "imported").unlink()
    mine.write_text(CODE + "# changed\n")
    with safe_open(fold / "model.safetensors", "pt") as file:
        assert "mine" not in json.dumps(file.metadata())
    save("in.csv", person, ppg="ppg_wrist", ecg="ecg")
    cli("report run")
    with pytest.raises(SystemExit, match=r"Name its code with --method"):
        cli(f"translate in.csv --out out.csv --model {fold}/model.safetensors")
    assert "Filter" in (tmp_path / "run/report.html").read_text() and not (tmp_path / "imported").exists()

    cli(f"translate in.csv --out out.csv --model {fold}/model.safetensors --method mine.py:Filter")
    assert pd.read_csv("out.csv")["pulse"].notna().mean() > 0.99
    cli("report run --method mine.py:Filter")
    assert pd.read_csv("run/tables/cost.csv")["parameters"].tolist() == [83]
    with pytest.raises(SystemExit, match=r"different settings \(code\)"):
        cli(f"{RUN} --method mine.py:Filter --steps 60 --set taps=41 --out run")


def test_a_method_that_ignores_the_ecg_translates_without_one(cli, person, mine):
    mine.write_text(CODE.replace("spec.channels", "1").replace('"x"]', '"x"][:, :1]').replace("k(x)", "k(x[:, :1])"))
    cli(f"{RUN} --method mine.py:Filter --steps 5 --jobs 1 --no-notebooks --out run")
    model = physiolab.load_model("run/simulated-pulse/Filter/fold-0/model.safetensors", method="mine.py:Filter")
    assert model.translate({"ppg": person["ppg_wrist"].values}, fs=250).coverage > 0.99


def test_an_installed_package_offers_a_recipe(cli, tmp_path, monkeypatch, person):
    (about := tmp_path / "mine-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[physiolab.methods]\nshort = mine:Short\n")
    monkeypatch.syspath_prepend(tmp_path)
    cli(f"{RUN} --method short --jobs 1 --no-notebooks --out run")
    model = tmp_path / "run/simulated-pulse/short/fold-0/model.safetensors"
    assert pd.read_csv(model.with_name("history.csv"))["step"].max() == 7
    with pytest.raises(physiolab.InputError, match="from outside"):
        physiolab.load_model(model)
    assert physiolab.load_model(model, "short").translate(person).coverage > 0.99


def test_a_bare_class_gets_a_real_budget(mine):
    assert Experiment("simulated", f"{mine}:Filter", "pulse").resolved().recipe().training.steps > 100


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("mine.py", "Say which class"),
        ("absent.py:Filter", "no file"),
        ("mine.py:Filtre", "Choose from: Filter, Short"),
        ("mine.py:direct", "name of a built-in method"),
        ("broken.py:Filter", "NameError"),
    ],
)
def test_a_mistake_is_named(cli, tmp_path, method, cause):
    (tmp_path / "broken.py").write_text("oops")
    with pytest.raises(SystemExit, match=cause):
        cli(f"{RUN} --method {method} --out run")
