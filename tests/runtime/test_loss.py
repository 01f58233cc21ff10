"""The guard on lossy files."""

import numpy as np
import pytest

from polu_export.package.contract import Contract
from polu_export.runtime.loss import judge
from polu_export.util.statistics import chance_of, difference_interval, share_interval
from tests.helpers import normal


def judged(actual, expected, labels=None, **meaning):
    contract = Contract(shape=(1,), unit_range=False, output_shape=expected.shape[1:], **meaning)
    return judge(actual, expected, contract, 0.5, labels)


def test_the_estimate_covers_the_true_loss_of_a_calibrated_model():
    logits = 3 * normal(100_000, 10)
    labels = (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(1)
    verdicts = []
    for noise in (0.03, 0.3, 0.6):
        actual = logits + noise * normal(100_000, 10, seed=2)
        lost = 100 * np.mean((logits.argmax(1) == labels) * 1 - (actual.argmax(1) == labels))
        result = judged(actual[:100], logits[:100])
        assert result.interval[1] > lost - 0.03
        verdicts.append(bool(result.fault))
    assert verdicts == [False, True, True]


@pytest.mark.parametrize("values", ["logits", "probabilities"])
def test_neither_scale_nor_labels_excuse_noise(values):
    expected = normal(300, 4) / 100
    actual = expected + normal(300, 4, seed=1) / 200
    if values == "probabilities":
        actual, expected = (np.exp(v) / np.exp(v).sum(1, keepdims=True) for v in (actual, expected))
    for labels in (None, (expected.argmax(1) + 1) % 4):
        assert "past --max-drop" in judged(actual, expected, labels, values=values).fault


@pytest.mark.parametrize("margin", [0.1, 5])
def test_a_rare_class_may_not_vanish(margin):
    labels = np.r_[np.arange(4996) % 2, [2] * 4]
    expected = 5 * np.eye(3, dtype="f4")[labels]
    expected[-4:] = [0, 0, margin]
    actual = expected.copy()
    actual[-4:, 2] = -0.1
    for known in (labels, None):
        assert judged(actual, expected, known).fault == "loses 4 of the 4 pictures of the class 2"


def test_labels_can_show_a_loss_that_the_margins_hide():
    expected = np.c_[np.zeros(2000), np.r_[np.full(30, 0.01), np.tile([5, -5], 985)]].astype("f4")
    actual, labels = expected - np.float32([0, 0.02]), expected.argmax(1)
    assert judged(actual, expected).fault is None
    assert "1.50 points by the labels" in judged(actual, expected, labels).fault


@pytest.mark.parametrize(
    ("shape", "task"), [((1,), "binary"), ((2,), "classes"), ((3, 4, 4), "features")]
)
def test_numbers_are_judged_by_how_they_vary(shape, task):
    expected = 10 * normal(200, *shape) + np.arange(1, shape[-1] + 1, dtype="f4") * 400
    noise = normal(200, *shape, seed=1)
    assert judged(expected + noise / 2, expected, task=task).fault is None
    assert judged(expected + 2 * noise, expected, task=task).loss == pytest.approx(2, rel=0.3)


def test_each_label_of_a_multi_label_model_counts():
    expected = 4 * normal(200, 5)
    assert judged(expected + 0.01, expected, task="multi-label").fault is None
    assert judged(expected + np.float32([0, 0, 2, 0, 0]), expected, task="multi-label").fault


def test_the_statistics_give_their_textbook_values():
    assert share_interval(81, 263) == pytest.approx((25.53, 36.62), abs=0.01)
    assert chance_of(9, 10) == pytest.approx(11 / 1024)
    assert chance_of(2, 3, 0.1) == pytest.approx(0.028)
    assert difference_interval(86, 150, 1600) == pytest.approx((-5.87, -2.12), abs=0.01)
