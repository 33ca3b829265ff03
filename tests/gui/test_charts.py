"""Smoothing, thinning, zooming and reading off a plot."""

import numpy
import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

from greenroom.gui.pages.training.chart import Chart, Scale, SharedViewRange
from greenroom.gui.pages.training.curve import Curve

STEPS = 100_000


@pytest.mark.parametrize("window", [1, 3, 41])
def test_smoothing_is_centred_and_stops_at_a_stage(window):
    steps, values = numpy.arange(1.0, 21), numpy.random.default_rng(0).random(20)
    curve, reach = Curve("Loss", steps, values, 0, window, breaks=[9]), window // 2
    expected = [
        stage[max(place - reach, 0) : place + reach + 1].mean()
        for stage in (values[:8], values[8:])
        for place in range(len(stage))
    ]
    lines, _ = curve.strokes((0, 20), 100)
    assert [y for line in lines if not line.faint for y in line.y] == pytest.approx(expected)
    assert [curve.average_at(place) for place in range(20)] == pytest.approx(expected)


def test_a_long_run_is_thinned_keeps_its_spike_and_can_be_zoomed_and_read(qtbot):
    values, view_range = numpy.ones(STEPS), SharedViewRange()
    values[STEPS // 2 - 1], view_range.whole = 9, (0, STEPS)
    curve, chart = Curve("Loss", numpy.arange(1.0, STEPS + 1), values, 0), Chart("Loss", Scale(), view_range)
    qtbot.addWidget(chart)
    chart.resize(600, 200)
    chart.show()
    chart.show_curves([curve], {})
    assert len(chart.series[0].x) <= chart.width()
    assert max(curve.strokes(view_range.across, 300)[1][0].high) == 9

    QTest.mousePress(chart, Qt.MouseButton.LeftButton, pos=chart.to_pixels(40_000, 1).toPoint())
    QTest.mouseRelease(chart, Qt.MouseButton.LeftButton, pos=chart.to_pixels(60_000, 1).toPoint())
    assert view_range.across == pytest.approx((40_000, 60_000), rel=0.01)
    view_range.cursor.set(STEPS // 2)
    assert [text for _, _, text in chart.readout()] == ["Loss  9"]
    QTest.keyClick(chart, Qt.Key.Key_0)
    assert view_range.across == view_range.whole
