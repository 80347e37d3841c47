"""Beats where there is a heart, whatever its rhythm, and none where there is not."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import physiolab
from physiolab import InputError
from physiolab.data.catalogue import DATASETS
from physiolab.data.hearts import simulate_heart
from physiolab.data.impostors import synthetic_motion
from physiolab.data.rhythms import Rhythm, invented_rhythm, read_rhythms
from physiolab.data.simulate import simulate
from physiolab.evaluation.beat_metrics import best_delay, filled_pauses
from physiolab.evaluation.metrics import f1
from physiolab.experiments.studies.non_hearts import non_hearts
from physiolab.experiments.studies.references import cases
from physiolab.experiments.studies.trust import score_beats
from physiolab.methods.beats_first import tracking
from physiolab.methods.beats_first.decode import LONGEST, SHORTEST, best_path
from physiolab.signals.beats import nearest
from physiolab.signals.filters import resample
from physiolab.signals.intervals import BeatList
from physiolab.signals.quality import without_jumps
from physiolab.signals.recording import ACC, Channel, Recording
from physiolab.signals.rhythm import IRREGULAR, rhythm_of


def times(result):
    return result.beats["time_s"].to_numpy()


def in_step(result, truth):
    return times(result) - best_delay(times(result), truth, 0.4)


def rhythm(intervals, fibrillating=False):
    beats = np.cumsum(intervals)
    return Rhythm(beats, np.zeros(len(beats), bool), np.full(len(beats), fibrillating))


def fibrillation(seed):
    """Three minutes at about 80 bpm, with a real pause every 25 beats."""
    intervals = np.random.default_rng(seed).uniform(0.5, 1.0, 250)
    intervals[20::25] = 1.7
    return simulate_heart(seed, rhythm(intervals, True), 180)


def walking(person, seed):
    artefact, acc = synthetic_motion(np.random.default_rng(seed), 6000)
    ppg, moved = person["ppg"], resample(artefact[0], 31.25, 125, 180 * 125)
    axes = {axis: Channel(x, 31.25, unit="g", kind=axis) for axis, x in zip(ACC, acc, strict=True)}
    return Recording({"ppg": replace(ppg, values=ppg.values + 0.3 * ppg.values.std() * moved), **axes})


@pytest.mark.parametrize("seed", range(3))
def test_the_decoder_finds_the_path_that_a_plain_search_does(seed):
    rng = np.random.default_rng(seed)
    evidence = rng.normal(0, 2, 900).astype(np.float32)
    evidence[[0, -1]] = 100  # pins both ends
    scores = np.tile(rng.normal(-4, 1, LONGEST - SHORTEST + 1).astype(np.float32), (29, 1))
    best = [(0.0, [0])]
    for t in range(1, 900):
        steps = [
            (best[t - d][0] + scores[0, LONGEST - d], best[t - d][1]) for d in range(SHORTEST, min(LONGEST, t) + 1)
        ]
        total, path = max(steps, default=(-np.inf, []))
        best.append((total + evidence[t], [*path, t]))
    assert best_path(evidence, scores).tolist() == best[-1][1]


@pytest.mark.parametrize("moving", [False, True], ids=["still", "walking"])
def test_pauses_stay_pauses_and_the_stretch_is_marked(model, moving):
    filled = []
    for seed in range(4):
        person = fibrillation(seed)
        truth, result = person.events["beats"], model.translate(walking(person, seed) if moving else person)
        filled += filled_pauses(in_step(result, truth), BeatList.of(truth)).tolist()
        assert f1(in_step(result, truth), truth, 0.1) > 0.93 and result.beats["irregular"].mean() > 0.9
    assert len(filled) > 30 and np.mean(filled) < 0.2


def test_a_steady_heart_is_not_marked(model, person):
    assert not model.translate(person).beats["irregular"].any()


@pytest.mark.parametrize("seed", [0, 1, 7, 8])  # hearts that still open their valve at that rate
def test_a_sudden_fast_run_and_a_long_stop_keep_their_beats(model, seed):
    intervals = np.concatenate([[0.85] * 60, [0.42] * 25, [0.85] * 40, [3.4], [0.85] * 60])
    person = simulate_heart(seed, rhythm(intervals * np.random.default_rng(seed).normal(1, 0.015, 186)), 145)
    truth = person.events["beats"]
    found = in_step(model.translate(person), truth)
    assert np.mean(np.abs(nearest(truth[60:85], found) - truth[60:85]) < 0.1) > 0.85
    assert not filled_pauses(found, BeatList.of(truth)).any() and len(found) <= len(truth) + 1


@pytest.mark.parametrize("stop", [5, 8, 12])
@pytest.mark.parametrize("seed", range(3))
def test_seconds_without_a_pulse_are_left_empty(model, seed, stop):
    intervals = np.concatenate([[0.85] * 60, [stop], [0.85] * 60])
    person = simulate_heart(seed, rhythm(intervals * np.random.default_rng(seed).normal(1, 0.015, 121)), 100)
    truth, result = person.events["beats"], model.translate(person)
    first, last = truth[np.diff(truth).argmax() + np.arange(2)]
    assert not result.beats["time_s"].between(first + 0.4, last - 0.4).any() and len(result.beats) > len(truth) - 4
    assert result.to_frame().query("@first + 1.2 < time_s < @last - 0.7")["ecg"].isna().all()


def test_fibrillation_has_no_p_wave_and_qt_follows_the_rate(model):
    def mean_beat(person, longer_than=0):
        result = model.translate(person)
        chosen = times(result)[result.beats["interval_s"] > longer_than][2:-2]
        return np.interp(
            chosen[:, None] + np.arange(-0.3, 0.5, 0.004), result.to_frame()["time_s"], result.signal
        ).mean(0)

    def p_wave(beat):
        return beat[25:50].max() - (beat[10] + beat[57]) / 2

    jitter = np.random.default_rng(0).normal(1, 0.02, 450)
    slow, fast = (mean_beat(simulate_heart(1, rhythm(period * jitter), 170)) for period in (0.95, 0.48))
    assert p_wave(mean_beat(fibrillation(1), 0.85)) < 0.4 * p_wave(slow)
    assert slow[105:170].argmax() - fast[105:150].argmax() > 10  # 40 ms


def test_non_hearts_are_left_empty(model):
    drawn = {r.name: model.translate(r).coverage for r in non_hearts([simulate(9, 120, motion=2)], each=6, seed=11)}
    assert np.mean(list(drawn.values())) < 0.05, drawn


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("trouble", ["zeros", "sentinels", "steps", "flip"])
def test_glitches_steps_and_a_flipped_sign_cost_nothing(model, person, trouble, seed):
    rng, fs = np.random.default_rng(seed), [25, 64, 250][seed]
    clean = 9e4 - 400 * resample(person["ppg_wrist"].values, 250, fs, 180 * fs)
    spoilt, at = clean.copy(), int(rng.uniform(60, 120) * fs)
    if trouble in ("zeros", "sentinels"):
        spoilt[rng.random(len(clean)) < 0.005] = 0 if trouble == "zeros" else 2**22 - 1
    elif trouble == "steps":
        spoilt += np.cumsum((rng.random(len(clean)) < 0.05 / fs) * rng.choice([-1, 1], len(clean)) * 8000.0)
    else:
        spoilt[at:] *= -1
    before, after = (times(model.translate(x, fs=fs)) for x in (clean, spoilt))
    away = [t[np.abs(t - at / fs) > 10 * (trouble == "flip")] for t in (before, after)]
    assert f1(*away, 0.03) > 0.99


@pytest.mark.parametrize("bpm", [35, 80, 190])
def test_a_clean_pulse_has_no_jumps_even_when_held_between_samples(bpm):
    for seed in range(20):
        ppg = simulate_heart(seed, rhythm(np.full(200, 60 / bpm)), 60)["ppg"].values[::5]
        for x, fs in ((ppg, 25), (np.repeat(ppg, 20), 500)):
            assert without_jumps(x, fs) is x


def test_blocks_join_without_a_seam(model, monkeypatch):
    ppg = simulate(503, 900, motion=0)["ppg_wrist"].values
    whole = times(model.translate(ppg, fs=250))
    monkeypatch.setattr(tracking, "BLOCK", 8192)
    assert np.abs(times(model.translate(ppg, fs=250)) - whole).max() < 1e-3


def test_the_summary_says_what_was_left_out_and_why(cli, save, person):
    ppg = person["ppg_wrist"].values.copy()
    ppg[30 * 250 : 50 * 250], ppg[100 * 250 : 150 * 250] = 0, np.sin(np.arange(50 * 250) / 25)
    save("in.csv", Recording({"ppg": Channel(ppg, 250)}), ppg="ppg")
    said = cli("translate in.csv --out out.csv")
    assert "20 s missing or flat" in said and "without a heartbeat" in said and "100% usable" not in said


def test_calibration_finds_the_clean_minute_on_a_loose_clock(model):
    person, rng = simulate(504, 300, motion=0), np.random.default_rng(0)
    ppg, ecg = person["ppg_wrist"], person["ecg"]
    ppg.values[: 100 * 250] = rng.normal(0, 0.3, 100 * 250)
    ecg.values[220 * 250 :] = rng.normal(0, 0.3, 80 * 250)
    paired = Recording({"ppg": ppg, "ecg": replace(ecg, fs=250 * (1 + 400e-6), start=3.7)})
    later = simulate(504, 300, motion=0)
    assert f1(times(model.calibrate(paired).translate(later)), later.events["beats"], 0.1) > 0.98
    with pytest.raises(InputError, match=r"PPG has no clear heartbeat.* from 10 s"):
        model.calibrate(paired, start=10)
    with pytest.raises(InputError, match="ECG is too noisy"):
        model.calibrate(paired, start=235)


@pytest.mark.parametrize(
    ("name", "source", "target"), [("pulse", "ppg_wrist", "ppg_finger"), ("scg", "scg_apex", "scg_sternum")]
)
def test_every_model_refuses_another_heart(person, name, source, target):
    channels = {
        "source": replace(person[source], kind="source"),
        "target": replace(simulate(1, 180, motion=0)[target], kind="target"),
    }
    with pytest.raises(InputError, match="same heart"):
        physiolab.calibrate(Recording(channels), name)


def test_strangers_at_the_same_mean_rate_are_refused(model):
    rng = np.random.default_rng(0)
    for seed in range(15):
        ours, theirs = (invented_rhythm(rng, 400).beats for _ in range(2))
        intervals = [np.diff(beats)[:120] * 0.7 / np.diff(beats)[:120].mean() for beats in (ours, theirs)]
        a, b = (simulate_heart(seed, rhythm(x * rng.normal(1, 0.01, 120)), 80) for x in intervals)
        with pytest.raises(InputError):
            model.calibrate(Recording({"ppg": a["ppg"], "ecg": b["ecg"]}))


def test_intervals_alone_tell_labelled_fibrillation(real):
    rhythms = list(islice(read_rhythms(real("rhythms")), 0, None, 3))
    marked = np.concatenate([rhythm_of(r.beats) == IRREGULAR for r in rhythms])
    labelled = np.concatenate([r.fibrillating for r in rhythms])
    assert marked[labelled].mean() > 0.85 and marked[~labelled].mean() < 0.1


def test_real_wrists_and_rhythms(real, model):
    for name in (
        "troika",
        "bami",
        "galaxyppg",
        "welltory",
        "wrist_exercise",
        "perform_af",
        "capnobase",
        "challenge2015",
    ):
        real(name)
    scores = {}
    for case in cases():
        beats = model.translate(case.recording).beats
        found = BeatList(beats["time_s"].to_numpy(), beats["interval_s"].to_numpy())
        scores.setdefault(case.group, []).append(score_beats(case, found))

    def mean(group, metric):
        return np.nanmean([row[metric] for row in scores[group]])

    assert mean("troika", "hr_error") < 0.8 and mean("bami", "hr_error") < 1.2
    assert min(mean("troika", "f1"), mean("bami", "f1")) > 0.975 and mean("capnobase", "f1") > 0.995
    assert mean("perform_af, in AF", "f1") > 0.96 and mean("perform_af, in AF", "filled") < 0.3 * mean(
        "perform_af, in AF", "pauses"
    )
    assert mean("wrist_exercise", "wrong") < 0.05 * mean("wrist_exercise", "windows")


def test_a_real_wrist_on_a_loose_clock_calibrates(real, model):
    assert model.calibrate(real("formats/edf/s2_low_resistance_bike.edf")).checkpoint.calibrated
    with pytest.raises(InputError, match="PPG has no clear heartbeat"):
        model.calibrate(real("wrist_exercise/s2_walk.edf"))


@pytest.mark.parametrize("name", ["bidmc04", "bidmc13", "bidmc16"])
@pytest.mark.parametrize("step", [0.3, -0.3])
def test_align_follows_a_step_of_the_delay_in_a_steady_heart(real, name, step):
    recording = next(r for r in DATASETS["bidmc"].load(real("bidmc")) if r.name == name)
    ppg, ecg = replace(recording["PLETH"], kind="ppg"), replace(recording["II"], kind="ecg")
    stepped = replace(ppg, values=np.interp(ppg.times - step * (ppg.times > 240), ppg.times, ppg.values))
    [(time, size)] = physiolab.align(Recording({"ecg": ecg}), Recording({"ppg": stepped})).fit.steps
    assert abs(time - 240) < 5 and abs(size - step) < 0.04


def test_the_rate_alone_does_not_carry_beats_through_noise_on_a_walking_wrist(model):
    person = simulate(seed=101, seconds=180)
    person["ppg_wrist"].values[100 * 250 : 120 * 250] = np.random.default_rng(0).normal(0, 0.3, 20 * 250)
    assert not model.translate(person).beats["time_s"].between(103, 117).any()
