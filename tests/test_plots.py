import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxgrad as jg
from tests.scripts.killed_networks import grow

NARROW = np.array([0.001234, 0.001233, 0.001231])
"""Losses whose ticks have long labels."""


@pytest.mark.parametrize("make", [lambda: jg.History(NARROW, NARROW, NARROW), lambda: grow(None)])
def test_a_plot_keeps_its_labels_inside_the_figure(make):
    figure = make().plot().figure
    figure.draw_without_rendering()
    drawn = figure.get_tightbbox()
    plt.close(figure)
    assert figure.bbox_inches.count_contains(drawn.corners()) == 4
