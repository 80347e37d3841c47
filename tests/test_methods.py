"""One contract for every method: it learns, reloads to the same prediction, and never sees the target."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from physiolab.data.catalogue import DATASETS, simulated_windows
from physiolab.data.simulate import simulate
from physiolab.data.tasks import TASKS
from physiolab.data.windows import make_windows
from physiolab.evaluation.evaluate import predictions
from physiolab.training.checkpoint import Checkpoint, load_checkpoint
from physiolab.training.fit import Stepper, Training, fit, validate
from physiolab.training.presets import recipes

windows_of = cache(lambda task: simulated_windows(task, people=2, seconds=30))
EVERY = [(task, name) for task in ("ecg", "pulse") for name in recipes(task)]
EVERY += [("scg", "cylinder-bridge"), ("scg", "own-beat"), ("scg-sliding", "cylinder-bridge")]


@cache
def stranger(task, target_seed):
    """One person's inputs, with the target channel of the person `target_seed`."""
    roles = DATASETS["simulated"].tasks[task]
    people = {role: simulate(target_seed if role == "target" else 7, 16) for role in roles}
    recording = replace(people["source"], channels={role: people[role][name] for role, name in roles.items()})
    return make_windows([recording], TASKS[task])


def build(task, name):
    recipe = recipes(task)[name]
    if name == "beats-first":
        recipe = recipe.but(tracker=recipe.settings["tracker"] | {"pool": 60})
    recipe = recipe.overridden({"remix": min(recipe.augmentation.remix, 20)})
    torch.manual_seed(0)
    return recipe, recipe.build(TASKS[task])


@pytest.mark.parametrize(("task", "name"), EVERY)
def test_contract(task, name, tmp_path):
    (recipe, method), windows = build(task, name), windows_of(task)
    training = replace(recipe.training, steps=40, batch=8, lr=5e-3, checks=1)
    if name in TASKS[task].controls:
        fit(method, windows, windows, training)
    else:
        held = method.examples(windows)
        if name == "cardiogan":  # its paired error need not fall, so its generators' own loss is the test
            loss = lambda: method.opposed_losses(held)[0].mean().item()  # noqa: E731
        else:
            loss = lambda: validate(method, held, training, 32)  # noqa: E731
        before = loss()
        fit(method, windows, windows, training, progress=False, varied=recipe.augmentation)
        assert loss() < 0.95 * before

    Checkpoint(name, recipe, method).save(tmp_path / "model.safetensors")
    loaded = load_checkpoint(tmp_path / "model.safetensors").method
    true, altered = stranger(task, 7), stranger(task, 8)
    shared = np.intersect1d(true.start, altered.start)[:2]  # the SCG protocol rejects beats by their target too
    true, altered = (w.select(np.isin(w.start, shared)) for w in (true, altered))
    first, second = (next(predictions(m, w, 0, recipe)).values for m, w in ((method, true), (loaded, altered)))
    assert first.shape == true.target.shape and not np.allclose(true.target, altered.target)
    assert np.array_equal(first, second, equal_nan=True) != (name == "oracle")


def test_a_calibration_on_beats_recalls_them_and_is_stored_whole(tmp_path):
    (recipe, method), windows = build("scg", "cylinder-bridge"), windows_of("scg")
    murmur = np.sin(np.arange(1024) / 5) * (np.abs(np.arange(1024) - 650) < 60)  # of which the source says nothing
    windows, own = replace(windows, y=windows.y + murmur), np.flatnonzero(windows.subject == windows.subject[0])
    method.eval().settle(windows.select(own[:16]))
    later, forgetful = windows.select(own[18:]), copy.deepcopy(method)
    forgetful.recall.beats = method.recall.beats[:0]
    Checkpoint("cylinder-bridge", recipe, method).save(tmp_path / "me.safetensors")
    loaded = load_checkpoint(tmp_path / "me.safetensors").method
    kept, stored, without = (m.predict(later.inputs) for m in (method, loaded, forgetful))
    assert np.array_equal(kept, stored)
    assert np.abs(kept - later.target).mean() < 0.8 * np.abs(without - later.target).mean()


@pytest.mark.parametrize("name", [name for name in recipes("pulse") if name not in TASKS["pulse"].controls])
def test_silence_gives_finite_losses_and_predictions(name):
    (_, method), windows = build("pulse", name), windows_of("pulse")
    silent = replace(windows, x=0 * windows.x, y=0 * windows.y)
    assert np.isfinite(fit(method, silent, None, Training(steps=2, batch=2, checks=1), progress=False)[0]["train"])
    assert np.isfinite(method.predict(silent.inputs)).all()


@pytest.mark.parametrize(
    ("task", "name"), [(task, name) for task in ("ecg", "pulse") for name in recipes(task) if "-no-" not in name]
)
def test_paper_sizes_step_and_sample_without_waiting_for_the_device(task, name, monkeypatch):
    """Tensors on the meta device have no values, so reading one, which would stall a GPU, raises."""
    recipe = recipes(task, "paper")[name].overridden({"remix": 0, "training.mixed_precision": False}).trained(batch=2)
    if name in TASKS[task].controls:
        assert not list(recipe.build(TASKS[task]).parameters())
        return
    with torch.device("meta"):
        method = recipe.build(TASKS[task]).to("meta")
    method = method.with_steps(2) if hasattr(method, "steps") else method
    for draw in ("rand", "randn", "randint"):
        real = getattr(torch, draw)
        monkeypatch.setattr(torch, draw, lambda *a, real=real, generator, device: real(*a, device="meta"))
    monkeypatch.setattr("physiolab.training.fit.Generator", lambda device: torch.Generator())
    monkeypatch.setattr("physiolab.training.fit.mixed_precision", lambda device, enabled: nullcontext())
    stepper = Stepper(method, windows_of(task), replace(recipe.training, steps=10), 0, recipe.augmentation)
    assert stepper(0).device.type == "meta"
    monkeypatch.setattr(method, "array", lambda name: np.zeros(1), raising=False)  # closed-form parts, for the metadata
    export = method.eval().export()
    assert all(y.is_meta for y in export.run(*(x.to("meta") for x in export.example(2).values())))


def test_a_run_resumes_from_another_device_s_generator():
    stepper = Stepper(build("pulse", "direct")[1], windows_of("pulse"), Training(steps=2, batch=2))
    stepper(0)
    stepper.restore(stepper.state() | {"generator": torch.arange(16, dtype=torch.uint8)})  # the size of CUDA's
    assert stepper(1).isfinite()


def test_a_resumed_run_equals_one_that_never_stopped(tmp_path, monkeypatch):
    windows, training, step = windows_of("ecg"), Training(steps=12, batch=4, checks=3), Stepper.__call__
    whole = build("ecg", "beatflow")[1]
    history = fit(whole, windows, windows, training, progress=False)

    def killed(self, number):
        if number == 6:
            raise KeyboardInterrupt
        return step(self, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "__call__", killed)
        fit(build("ecg", "beatflow")[1], windows, windows, training, resume=tmp_path / "resume", progress=False)
    taken, resumed = [], build("ecg", "beatflow")[1]
    monkeypatch.setattr(Stepper, "__call__", lambda self, number: taken.append(number) or step(self, number))
    assert fit(resumed, windows, windows, training, resume=tmp_path / "resume", progress=False) == history
    assert taken[0] == 4 and all(map(torch.equal, whole.parameters(), resumed.parameters()))


@pytest.mark.parametrize(
    ("task", "name", "option"),
    [
        ("pulse", "direct", "mix"),
        ("pulse", "cylinder", "stretch"),
        ("scg", "affine", "turn_all"),
        ("ecg", "beatflow", "remix"),
    ],
)
def test_any_method_can_be_augmented(task, name, option):
    windows, losses = windows_of(task), []
    for amount in (0, 30 if option == "remix" else 0.3):
        recipe = recipes(task)[name].overridden({option: amount}).trained(steps=30, batch=8, lr=5e-3, checks=3)
        torch.manual_seed(0)
        history = fit(
            recipe.build(windows.spec), windows, windows, recipe.training, progress=False, varied=recipe.augmentation
        )
        assert history[-1]["validation"] < history[0]["validation"]
        losses.append(history[-1]["train"])
    assert losses[0] != losses[1]
