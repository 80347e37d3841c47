import numpy as np
import pandas as pd
import pytest
from scipy import stats

from physiolab.data.catalogue import simulated_windows
from physiolab.evaluation import statistics
from physiolab.evaluation.metrics import dtw_distance, f1, ht_distance, region_r, window_scores

TONE = np.cos(2 * np.pi * np.arange(512) / 64)[None]


def test_distances_by_hand():
    scores = window_scores(np.array([[1.0, 2, 3, 4]]), np.array([[1.0, 3, 2, 8]]), 500, ecg=False)
    assert np.allclose([scores["l1"], scores["rmse"], scores["r"]], [[1.5], [4.5**0.5], [10 / (5 * 29) ** 0.5]])


def test_ht_distance_of_a_scaled_and_shifted_tone():
    assert ht_distance(3 * np.roll(TONE, 16), TONE) == pytest.approx(np.hypot(2, np.pi / 2))
    assert ht_distance(np.roll(TONE, 48), TONE) == pytest.approx(np.pi / 2)


@pytest.mark.parametrize("seed", range(3))
def test_dtw_agrees_with_the_textbook_recursion(seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 1, 80))
    p, q, cost = a.reshape(-1, 4).mean(1), b.reshape(-1, 4).mean(1), np.full((21, 21), np.inf)
    cost[0, 0] = 0
    for i, j in np.ndindex(20, 20):
        cost[i + 1, j + 1] = (p[i] - q[j]) ** 2 + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    assert dtw_distance(a, b) == pytest.approx(cost[-1, -1] ** 0.5)


def test_f1_lets_a_beat_be_claimed_once():
    assert f1(np.array([0.95, 1.05, 2.2]), np.array([1.0, 2.0]), 0.1) == pytest.approx(2 / 5)


def test_heart_rate_error_by_hand():
    t = np.arange(1250) / 125
    slow, fast = (np.exp(-((((t - 0.25) % period - period / 2) / 0.012) ** 2))[None] for period in (1.0, 0.8))
    assert window_scores(slow, fast, 125, ecg=True)["hr_error"] == pytest.approx(15, abs=0.05)


def test_regions_are_scored_apart():
    target = np.random.default_rng(0).normal(size=250)
    prediction = np.where(np.arange(250) >= 133, -target, target)
    scores = [region_r(prediction, target, np.array([1.0]), 125, region) for region in ("r_p", "r_qrs", "r_t")]
    assert np.allclose(scores, [1, 1, -1])


@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_a_window_without_beats_counts_as_a_failure(fill):
    target = simulated_windows("ecg", 1, 20).target
    scores = window_scores(np.full_like(target, fill), target, 125, ecg=True)
    assert scores["failed"].all() and not scores["f1_100ms"].any() and (scores["hr_error"] > 50).all()
    assert all(np.isfinite(values).all() for values in scores.values())


def test_statistics_agree_with_scipy_and_count_a_person_once():
    a, b = np.random.default_rng(0).normal(size=(2, 9))
    rows = pd.DataFrame({"method": np.repeat(["a", "b"], 9), "subject": list("ABCDEFGHI") * 2, "r": [*a, *b]})
    rows = pd.concat([rows, rows[:4]]).assign(dataset="d", task="ecg", protocol="zero-shot")
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert statistics.summarise(rows)["half_width"][0] == pytest.approx((high - low) / 2)
    assert statistics.paired_tests(rows, "a")["p"][0] == pytest.approx(stats.wilcoxon(a, b).pvalue)
    assert statistics.holm(pd.Series([0.04, 0.01, 0.03])).tolist() == pytest.approx([0.06, 0.03, 0.06])
