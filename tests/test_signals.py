import numpy as np
import pytest
import scipy.signal
import torch
from scipy.optimize import linear_sum_assignment

from physiolab.data import public
from physiolab.evaluation.metrics import f1
from physiolab.flow.geometry import GEOMETRIES, Cylinder
from physiolab.flow.solvers import integrate
from physiolab.signals.analytic import analytic_signal, extended_hilbert, hilbert, transforms, unwrap, wrap
from physiolab.signals.beats import match, pulse_phase, r_peaks
from physiolab.signals.filters import condition


@pytest.mark.parametrize("length", [64, 255, 1024])
def test_hilbert_agrees_with_scipy(length):
    x = np.random.default_rng(length).normal(size=(3, 2, length))
    assert np.allclose(analytic_signal(torch.tensor(x)), scipy.signal.hilbert(x))
    assert np.allclose(unwrap(hilbert(torch.tensor(x))[0]), np.unwrap(np.angle(scipy.signal.hilbert(x))))


def extended_by_the_recursion(x):
    phase = np.unwrap(np.angle(scipy.signal.hilbert(x)))
    k, slope = np.arange(len(x)), (phase[-1] - phase[0]) / (len(x) - 1)
    h, m = np.fft.rfft(phase - slope * k), int(np.clip(round(slope * len(x) / (2 * np.pi)), 1, len(x) // 2 - 1))
    c = np.zeros(4 * len(x), complex)
    for n in range(len(h) - 1, -1, -1):
        if n > m:
            c[n] = 2 * h[n] + c[n + 2 * m]
        elif n == m:
            q = h[m] + c[3 * m] / 2
            c[n] = 2 * q.real + 1j * q.imag
        else:
            c[n] = h[n] + (np.conj(c[2 * m - n]) + c[n + 2 * m]) / 2
    return slope * k + np.fft.irfft(c[: len(h)], len(x))


def test_batched_extended_hilbert_agrees_with_the_bin_by_bin_recursion():
    t = np.arange(600) / 500
    x = np.stack([np.cos(2 * np.pi * hz * t + 0.3 * np.sin(2 * np.pi * 1.7 * hz * t)) for hz in (1, 3, 11, 40)])
    expected = np.stack([extended_by_the_recursion(row) for row in x])
    assert wrap(extended_hilbert(torch.tensor(x), clean=False)[0] - torch.tensor(expected)).abs().max() < 1e-6


@pytest.mark.parametrize("level", [0.0, 3.0])
@pytest.mark.parametrize("transform", transforms(500).values())
@pytest.mark.parametrize("geometry", GEOMETRIES.values())
def test_a_silent_window_stays_finite(geometry, transform, level):
    space = geometry(transform)
    state = space.encode(torch.full((2, 1, 128), level))
    assert space.decode(space.bridge(state, state, torch.rand(2))[0]).isfinite().all()


@pytest.mark.parametrize("seed", range(5))
def test_following_the_geodesic_velocity_arrives_and_stays_on_the_cylinder(seed):
    cylinder, rng = Cylinder(), np.random.default_rng(seed)
    start, end = (cylinder.encode(torch.tensor(rng.normal(size=(2, 1, 64)))) for _ in range(2))
    velocity = cylinder.log(start, end)
    arrived = integrate(lambda state, t: velocity, cylinder, start, 200, "heun")
    assert velocity[:, 0].abs().max() <= np.pi and (arrived - end).abs().max() < 1e-3
    assert torch.allclose(arrived[:, :2].norm(dim=1), torch.ones(1, dtype=torch.float64))


@pytest.mark.parametrize("seed", range(20))
def test_matching_finds_as_many_pairs_as_the_assignment_problem(seed):
    rng = np.random.default_rng(seed)
    found, truth = np.sort(rng.uniform(0, 3, 14)), np.sort(rng.uniform(0, 3, 11))
    allowed = np.abs(found[:, None] - truth) <= 0.1
    assert len(match(found, truth, 0.1)) == allowed[linear_sum_assignment(allowed, maximize=True)].sum()


@pytest.mark.parametrize("fs", [25, 54.75, 64, 124.945, 1000])
def test_resampling_keeps_time(fs):
    out = condition(np.sin(2 * np.pi * 1.3 * (0.37 + np.arange(round(600 * fs)) / fs)), fs, 125, 75000, start=0.37)
    assert np.abs(out - np.sin(2 * np.pi * 1.3 * np.arange(75000) / 125))[250:-250].max() < 0.01


def test_pulse_phase_follows_the_papers_edge_rules():
    ppg = np.zeros(400)
    ppg[[100, 200, 300]] = 1
    phase = pulse_phase(ppg, 125)
    assert np.allclose(phase[[0, 100, 150, 200, 299, 399]], [0, 0, 0.5, 0, 0.99, 0.99])
    assert not pulse_phase(ppg[:150], 125).any()


def test_r_peaks_agree_with_the_rated_peaks_of_capnobase(real):
    cases = [case for case in public.capnobase(real("capnobase")) if case.events]
    scores = [f1(r_peaks(case["ecg"].values, 300), case.events["beats"], 0.05) for case in cases]
    assert len(scores) >= 20 and np.mean(scores) >= 0.99
