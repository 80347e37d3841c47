"""Nothing of a user's is lost, mixed up or given away."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import wfdb

import physiolab
from physiolab import InputError
from physiolab.data.catalogue import DATASETS
from physiolab.data.simulate import simulate
from physiolab.files.studies import read_rows
from physiolab.signals.recording import Recording

NAMES = ["Müller", "Möller", "Zoë"]
QUICK = "--task pulse --method direct --steps 8 --jobs 1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def study(cli, save, tmp_path):
    """Three people's files and a manifest, under `raw`."""
    (tmp_path / "raw").mkdir()
    for k in range(3):
        save(f"raw/p{k}.csv", simulate(710 + k, 45, motion=0), ppg="ppg_wrist", finger="ppg_finger", ecg="ecg")
    rows = {"subject": NAMES, "file": [f"raw/p{k}.csv" for k in range(3)], "source": "ppg", "target": "finger"}
    pd.DataFrame(rows).to_csv("m.csv", index=False, encoding="cp1252")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "calibrate raw/p0.csv --out raw/p0.csv",
        "calibrate raw/p0.csv --reference raw/p1.csv --out raw/p1.csv",
        "calibrate raw/p0.csv --model me.safetensors --out me.safetensors",
        "export me.safetensors --out me.safetensors",
        "train m.csv --out m.csv",
        "train m.csv --out raw/p1.csv",
        "translate one --out one/x.csv",
        "translate one/x.csv --out link.csv",
        "translate e4 --out e4/BVP.csv",
        "translate e4/BVP.csv --out e4/ACC.csv",
        "translate record --out record.hea",
        "translate raw --out raw/visit2",
        "translate x.beats.csv --out x.csv",
    ],
)
def test_no_output_replaces_an_input(cli, study, model, line):
    for folder in ("one", "e4", "raw/visit2"):
        (study / folder).mkdir()
    for copy in ("one/x.csv", "raw/visit2/p0.csv", "x.beats.csv"):
        shutil.copy("raw/p0.csv", copy)
    os.link("one/x.csv", "link.csv")
    ppg = pd.read_csv("raw/p0.csv")["ppg"][::4]
    Path("e4/BVP.csv").write_text("1500000000.0\n64.0\n" + ppg.to_csv(index=False, header=False))
    Path("e4/ACC.csv").write_text("1500000000.0,1500000000.0,1500000000.0\n32,32,32\n" + "0,0,64\n" * 999)
    wfdb.wrsamp("record", 62.5, ["NU"], ["PLETH"], ppg.to_numpy()[:, None], fmt=["16"])
    model.save("me.safetensors")
    before = contents(study)
    with pytest.raises(SystemExit, match="replace the input"):
        cli(f"{line} --overwrite")
    assert contents(study) == before


def test_python_has_the_same_guard(study, model):
    for made in (model.translate("raw/p0.csv"), model.calibrate("raw/p0.csv")):
        with pytest.raises(InputError, match="replace the input"):
            made.save("raw/p0.csv", overwrite=True)


def test_a_folder_keeps_its_results_and_notices_a_changed_input(cli, study):
    cli("translate raw --out raw/out")
    Path("raw/out/p0.beats.csv").write_text("corrected")
    Path("raw/out/new.beats.csv").write_text("precious")
    Path("raw/out/new.png").touch()
    before = contents(study / "raw/out")
    with pytest.raises(SystemExit, match="other settings"):
        cli("translate raw --out raw/out --format parquet")
    shutil.copy("raw/p1.csv", "raw/new.csv")
    with pytest.raises(SystemExit, match=r"new\.beats\.csv already exists"):
        cli("translate raw --out raw/out")
    Path("raw/new.csv").replace("raw/p2.csv")
    with pytest.raises(SystemExit, match=r"p2\.csv: it has changed"):
        cli("translate raw --out raw/out")
    assert contents(study / "raw/out") == before
    cli("translate raw --out raw/out --overwrite")
    assert Path("raw/out/p2.csv").read_bytes() == Path("raw/out/p1.csv").read_bytes()


def test_a_translated_folder_moves_and_migrates(cli, study):
    cli("translate raw --out out")
    record = json.loads(Path("out/translate.json").read_text())
    assert str(study) not in json.dumps(record)
    shutil.copytree("raw", "moved/raw", copy_function=shutil.copy)
    shutil.copytree("out", "moved/out")
    before = contents(study / "moved/out")
    cli("translate moved/raw --out moved/out")
    assert contents(study / "moved/out") == before

    old = {"format": 1, "input": "/somewhere/raw"} | {name: record[name] for name in ("model", "fs", "channels")}
    Path("out/translate.json").write_text(json.dumps(old))
    stamp = Path("out/p0.csv").stat().st_mtime_ns
    cli("translate raw --out out")
    assert (
        json.loads(Path("out/translate.json").read_text()) == record and Path("out/p0.csv").stat().st_mtime_ns == stamp
    )

    Path("out/translate.json").write_text("")
    with pytest.raises(SystemExit, match="--overwrite"):
        cli("translate raw --out out")


def test_a_study_names_nobody_in_its_model_and_resumes_after_a_move(cli, study, monkeypatch):
    cli(f"train m.csv {QUICK} --folds 0 --out {{a}}.safetensors")
    header = Path("{a}.safetensors").read_bytes().decode("latin-1")
    assert not [name for name in ("ller", "Zo\\", "p0", "raw") if name in header[: header.index("weight")]]
    assert not [path for path, content in contents(study / "{a}.run").items() if str(study).encode() in content]

    (moved := study / "moved").mkdir()
    for name in ("raw", "m.csv", "{a}.run"):
        shutil.move(name, moved)
    monkeypatch.chdir(moved)
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("model.safetensors")}
    cli(f"train m.csv {QUICK} --folds 0 --out {{a}}.safetensors")
    assert {path: path.stat().st_mtime_ns for path in before} == before

    Path("renamed.csv").write_text(
        "subject,file,source,target\n" + "".join(f"S{k},raw/p{k}.csv,ppg,finger\n" for k in range(3))
    )
    with pytest.raises(SystemExit, match="would leak"):
        cli("run --dataset renamed.csv --task pulse --init {a}.safetensors --out again")


def test_a_format_1_checkpoint_loses_its_names_when_saved(tmp_path):
    old = physiolab.load_model(Path(__file__).parent / "format1/run/simulated-pulse/cylinder/fold-0/model.safetensors")
    old.save(tmp_path / "new.safetensors")
    assert old.checkpoint.subjects and b"sim0" not in (tmp_path / "new.safetensors").read_bytes()


@pytest.mark.parametrize("change", ["--steps 9", "--seed 1", "--split 3-fold", "--method affine --split 3-fold"])
def test_a_run_folder_refuses_a_fold_with_other_settings(cli, change):
    line = "run --dataset simulated --task pulse --steps 8 --jobs 1 --no-notebooks --out run"
    cli(f"{line} --method direct --folds 0")
    with pytest.raises(SystemExit, match="different settings"):
        cli(f"{line} --folds 1 {change} {'' if 'method' in change else '--method direct'}")


@pytest.mark.parametrize("form", ["cp1252", "utf-16", "xlsx"])
def test_manifests_keep_their_people_apart_and_welcome_other_columns(form, tmp_path):
    rows = pd.DataFrame({"Subject": NAMES, "File": "a.csv", "start": "09:30", "score": 3, "subject_age": 41})
    path = tmp_path / "m.xlsx" if form == "xlsx" else tmp_path / "m.csv"
    rows.to_excel(path, index=False) if form == "xlsx" else rows.to_csv(path, index=False, sep=";", encoding=form)
    assert [row["subject"] for row in read_rows(path)] == NAMES


@pytest.mark.parametrize("name", ["Ломе Бабиде", "李", "№ 7"])
def test_utf8_is_never_taken_for_another_encoding(name, tmp_path):
    (tmp_path / "m.csv").write_text(f"subject,file\n{name},a.csv\nrécup,b.csv\n", "utf-8")
    assert read_rows(tmp_path / "m.csv")[0]["subject"] == name


def test_align_takes_paths_and_the_chosen_pulse(cli, save, person):
    save("both.csv", Recording({"p": person["ppg_wrist"], "e": simulate(3, 180)["ecg"]}), green="p", ecg="e")
    save("chest.csv", person, ecg="ecg")
    assert json.loads(cli("align both.csv chest.csv --channel ppg=green --json"))["signals"] == ["pulse", "ecg"]
    assert abs(physiolab.align("chest.csv", "chest.csv").offset_s) < 1e-6


@pytest.mark.parametrize("line", ["calibrate raw/p0.csv", f"train m.csv {QUICK} --no-folds"])
def test_a_full_disk_is_named(cli, study, monkeypatch, line):
    def full(self, content):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(SystemExit, match="No space left"):
        cli(f"{line} --out new.safetensors")
    assert not list(study.rglob("*.safetensors"))


def test_a_truncated_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PHYSIOLAB_CACHE", str(tmp_path))
    whole = DATASETS["simulated"].windows("pulse")
    [path] = tmp_path.iterdir()
    for size in (0, 1000):
        path.write_bytes(path.read_bytes()[:size])
        assert np.array_equal(DATASETS["simulated"].windows("pulse").x, whole.x)
    cached = DATASETS["simulated"].windows("pulse")
    assert (cached.x.strides, cached.y.strides) == (whole.x.strides, whole.y.strides)  # so both train to the same bits


def test_a_very_short_training_still_reports(cli, study):
    Path("m.csv").write_text("subject,file\n" + "".join(f"S{k},raw/p{k}.csv\n" for k in range(3)))
    assert "report.html" in cli("train m.csv --steps 30 --folds 0 --jobs 1 --out model.safetensors")
