import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from physiolab import InputError, align
from physiolab.data import public
from physiolab.data.simulate import simulate
from physiolab.signals.align import align_beats
from physiolab.signals.recording import Recording


def on_another_clock(channel, offset, ppm):
    """What a device would hold whose clock reads `offset + t × (1 + drift)` at time t."""
    true_times = (channel.times - offset) / (1 + ppm * 1e-6)
    return replace(channel, values=np.interp(true_times, channel.times, channel.values))


def assert_recovers(channel, seed):
    offset, ppm = np.random.default_rng(seed).uniform([-30, -500], [30, 500])
    ecg = replace(channel, kind="ecg")
    pair = align(Recording({"ecg": ecg}), Recording({"ecg": on_another_clock(ecg, offset, ppm)}))
    assert abs(pair.offset_s - offset) < 0.02 and abs(pair.drift_ppm - ppm) < 30 and not pair.fit.steps


@pytest.mark.parametrize("seed", range(4))
def test_offset_and_drift_between_simulated_ecgs(seed):
    assert_recovers(simulate(seed, 480)["ecg"], seed)


def test_offset_and_drift_between_real_ecgs(real):
    for seed, recording in enumerate(islice(public.bidmc(real("bidmc")), 0, None, 4)):
        assert_recovers(recording["II"], seed)


def test_a_pulse_against_an_ecg_gives_the_drift_and_owns_up_to_travel_time():
    person = simulate(502, 480, motion=0)
    pair = align(Recording({"e": person["ecg"]}), Recording({"p": on_another_clock(person["ppg_wrist"], -20, 400)}))
    assert 0.1 < pair.offset_s + 20 < 0.4 and abs(pair.drift_ppm - 400) < 30 and "travel time" in pair.caveat


def test_hours_of_drift_a_step_and_a_dropout():
    rng = np.random.default_rng(0)
    first = np.cumsum(rng.normal(0.8, 0.03, 20000))
    second = first * (1 - 450e-6) + 3 - 0.8 * (first > 9000)
    fit = align_beats(first, second[(first < 4000) | (first > 4100)])
    assert np.abs(fit.to_second(first) - second).max() < 0.005 and len(fit.steps) == 1


@pytest.mark.parametrize("seconds", [40, 480])
@pytest.mark.parametrize("seed", range(4))
def test_two_hearts_at_one_rate_do_not_match(seed, seconds):
    first, second = np.cumsum(np.random.default_rng(seed).normal(1, 0.01, (2, seconds)), 1)
    assert align_beats(first, second).problem


def test_the_command_gives_json_a_plot_and_a_verdict(cli, save, person, tmp_path):
    save("a.csv", person, ecg="ecg")
    save("b.csv", Recording({"ecg": on_another_clock(person["ecg"], 4.2, 0)}), ecg="ecg")
    save("c.csv", simulate(1, 180), ecg="ecg")
    assert json.loads(cli("align a.csv b.csv --json"))["offset_s"] == pytest.approx(4.2, abs=0.002)
    assert (tmp_path / "a.align.png").exists()
    with pytest.raises(SystemExit, match="do not match"):
        cli("align a.csv c.csv")
    with pytest.raises(InputError, match="no ECG or pulse"):
        align(Recording({"x": person["acc_x"]}), person)
