import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from physiolab.cli.main import app
from physiolab.errors import InputError, require

ROOT = Path(__file__).parents[1]


def layer_faults(folder):
    """What import-linter says of the package in this folder; empty if it keeps the contracts of pyproject.toml."""
    words = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    return done.stdout if done.returncode else ""


def test_imports_point_one_way():
    assert not layer_faults(ROOT)


@pytest.mark.parametrize(
    ("module", "line", "verdict"),
    [
        ("signals/beats", "from ..data.folds import Fold", "physiolab.signals is not allowed to import physiolab.data"),
        ("data/folds", "def late():\n    from ..models import layers", "is not allowed to import physiolab.models"),
        ("inference/figures", "from .result import Result", "No cycles are allowed in physiolab.inference"),
    ],
)
def test_the_layer_check_finds_a_planted_fault(tmp_path, module, line, verdict):
    shutil.copytree(ROOT / "physiolab", tmp_path / "physiolab", ignore=shutil.ignore_patterns("weights", "__pycache__"))
    with (tmp_path / f"physiolab/{module}.py").open("a") as file:
        file.write(f"\n{line}\n")
    assert verdict in " ".join(layer_faults(tmp_path).split())


def test_every_dependency_has_a_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = project["dependencies"] + [name for extra in project["optional-dependencies"].values() for name in extra]
    assert [name for name in wanted if not re.search("[>=]=", name)] == ["physiolab[cluster,onnx,bench]"]


def test_help_imports_nothing_heavy():
    probe = "import sys, physiolab.cli.main; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"


def test_a_command_exits_quietly_once_torch_has_loaded_its_compiler():
    probe = "import torch._dynamo; from physiolab.cli.main import main; main()"  # as any optimiser does
    assert subprocess.run([sys.executable, "-c", probe, "--help"], capture_output=True, check=True).stderr == b""


def test_beats_and_hrv_never_import_torch(save, person, tmp_path):
    save(tmp_path / "a.csv", person, ppg="ppg_wrist")
    probe = "import sys, physiolab as p; p.hrv('a.csv'); p.beats_folder('.', 'out');"
    probe += "print({'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True, cwd=tmp_path).strip() == "set()"


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"pip install '\.\[onnx\]'"):
        require("onnxscript", "onnx")


def test_the_docs_name_every_option_and_link_to_files_that_exist():
    reference = (ROOT / "docs/commands.md").read_text("utf-8")
    for name, command in typer.main.get_command(app).commands.items():
        options = [option for parameter in command.params for option in parameter.opts if option.startswith("--")]
        assert f"physiolab {name}" in reference and not [option for option in options if option not in reference]
    for page in [
        ROOT / "README.md",
        *(ROOT / "docs").glob("*.md"),
        *(ROOT / "nbs").rglob("*.ipynb"),
    ]:
        links = re.findall(r"\]\(([\w./]+\.(?:md|ipynb|png|csv))[#)]", page.read_text("utf-8"))
        assert not [link for link in links if not (page.parent / link).exists()], page


def test_the_wheel_works_outside_the_checkout(tmp_path, save, person):
    """Installed in a new environment that borrows this one's dependencies, but not its editable physiolab."""

    def call(*words):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(words, cwd=tmp_path, env=clean, check=True, stdout=subprocess.PIPE, text=True).stdout

    shutil.copytree(ROOT / "physiolab", tmp_path / "source/physiolab")
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    call(sys.executable, "-m", "build", "--outdir", ".", "source")
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    python, physiolab = tmp_path / "env/bin/python", tmp_path / "env/bin/physiolab"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert call(python, "-c", "import physiolab; print(physiolab.__file__)").startswith(str(tmp_path / "env"))

    save(tmp_path / "wrist.csv", person, ppg="ppg_wrist")
    assert "100% usable" in call(physiolab, "translate", "wrist.csv", "--out", "ecg.csv")
    call(physiolab, "demo", "--steps", "10", "--out", "demo")
    assert (tmp_path / "demo/report.html").read_text("utf-8").count("data:image/png") >= 8
    assert len(list(tmp_path.glob("demo/*/*/fold-0/fold.ipynb"))) == 2
