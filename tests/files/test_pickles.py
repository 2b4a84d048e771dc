import pickle

import jax
import numpy as np
import pytest

import jaxgrad as jg
from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.skipif(jax.__version__ != "0.10.1", reason="JAX opens only its own version's pickles.")
def test_the_models_that_a_release_pickled_still_open_and_train():
    pytest.importorskip("torch")
    from tests.scripts.released_pickles import X, Y, use

    file = ROOT / "tests" / "fixtures" / "format2" / "models.pickle"
    models, expected, (quantiles, norms) = pickle.loads(file.read_bytes())
    for name, model in models.items():
        np.testing.assert_allclose(use(model), expected[name], rtol=1e-5, err_msg=name)
        history = jg.fit(model, X, Y, epochs=1)
        assert np.isfinite(history.train_loss).all() and (use(model) != expected[name]).any()
    assert quantiles == jg.Quantiles([0.1, 0.9])
    assert isinstance(norms, jg.GradNorms) and norms.norm.shape == (8,)
