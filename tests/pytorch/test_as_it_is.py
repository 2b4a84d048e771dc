"""A PyTorch module, Dataset and loss, passed straight to every function."""

import copy
import pickle

import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, compiles, table

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.pytorch import zoo  # noqa: E402

X = table(16)[0]
Y = np.arange(16) % 3
LOSS = nn.CrossEntropyLoss()
POOL = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))


class Net(nn.Module):
    """Its layers are not in alphabetical order, and two share a weight."""

    gain = 1.0

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4)
        self.inner, self.again, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.again.weight = self.inner.weight

    def forward(self, x):
        h = self.norm(self.stem(x)).tanh()
        return self.gain * self.head(h + self.again(self.inner(h).sin()))


def backward_each(net):
    net = copy.deepcopy(net).eval()
    named = {name: each for name, each in net.named_parameters() if each.requires_grad}
    rows = [torch.autograd.grad(LOSS(net(x[None]), y[None]), [*named.values()]) for x, y in POOL]
    return {name: np.stack([row[i] for row in rows]) for i, name in enumerate(named)}


def norm(gradients, *names):
    return np.sqrt(
        sum((gradients[name].reshape(16, -1) ** 2).sum(1) for name in names or gradients)
    )


def outputs(net):
    return copy.deepcopy(net).eval()(torch.tensor(X)).detach().numpy()


def train(net, held=()):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net.train()
    for layer in held:
        layer.eval()
    for x, y in torch.utils.data.DataLoader(POOL, 8):
        optimizer.zero_grad()
        LOSS(net(x), y).backward()
        optimizer.step()


SGD = {"loss": LOSS, "epochs": 1, "batch_size": 8, "shuffle": False, "optimizer": optax.sgd(0.1)}


def assert_same_state(ours, theirs):
    for name, expected in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name], expected, 1e-4, 1e-6, err_msg=name)


def test_results_have_pytorchs_names_order_and_layouts_and_nothing_is_changed():
    net = Net()
    expected, before, random_state = backward_each(net), copy.deepcopy(net), torch.get_rng_state()
    gradients = jg.grads(net, POOL, loss=LOSS)
    assert list(gradients) == list(expected)
    for name in expected:
        assert_close(gradients[name], expected[name])
    assert list(jg.grad_norms(net, POOL, loss=LOSS, by_param=True).by_param) == list(expected)
    assert_close(jg.predict(net, POOL), outputs(net))
    assert net.training and all(each.grad is None for each in net.parameters())
    assert torch.equal(random_state, torch.get_rng_state())
    assert_same_state(net, before)


def test_wrt_takes_the_modules_own_objects_and_any_name_of_a_tied_weight():
    net = Net()
    expected = backward_each(net)
    for wrt, names in [
        (net.head.weight, ["head.weight"]),
        (net.again, ["inner.weight", "again.bias"]),
        (net.again.parameters(), ["inner.weight", "again.bias"]),
        (["again.weight", net.again.bias], ["inner.weight", "again.bias"]),
    ]:
        assert_close(jg.grad_norms(net, POOL, loss=LOSS, wrt=wrt).norm, norm(expected, *names))
    for foreign in (Net().head, net.head.weight.detach()):
        with pytest.raises(ValueError, match=r"wrt=<(Linear|Tensor)> matches no parameter"):
            jg.grad_norms(net, POOL, loss=LOSS, wrt=foreign)
    net.head.weight.requires_grad_(False)
    with pytest.raises(ValueError, match="It is frozen"):
        jg.grad_norms(net, POOL, loss=LOSS, wrt=net.head.weight)


def test_the_next_round_sees_new_weights_and_neither_reads_nor_compiles(monkeypatch):
    net = Net()
    jg.grad_norms(net, POOL, loss=LOSS, subset=[0, 1])
    jg.select(net, POOL, 2, method="badge", loss=LOSS, labeled=[0])
    train(net)
    with monkeypatch.context() as patch, compiles() as seen:
        patch.delattr("jaxgrad._torch.read.read")
        scores = jg.grad_norms(net, POOL, loss=LOSS, subset=np.arange(15, 2, -1))
        jg.select(net, POOL, 2, method="badge", loss=LOSS, labeled=[0, 1, 2])
    assert not seen
    assert_close(scores.norm, norm(backward_each(net))[15:2:-1])
    monkeypatch.setattr(Net, "gain", 2.0)
    assert_close(jg.grad_norms(net, POOL, loss=LOSS).norm, norm(backward_each(net)))


@pytest.mark.parametrize("frozen", [False, True])
def test_fit_writes_weights_and_statistics_back_in_place(frozen):
    ours, theirs = Net(), Net()
    weight = ours.head.weight
    history = jg.fit(ours, POOL, **SGD, frozen_stats=frozen and ours.norm, validation=POOL)
    train(theirs, [theirs.norm] if frozen else [])
    assert_same_state(ours, theirs)
    assert ours.head.weight is weight and not ours.training
    assert_close(history.val_loss, [LOSS(torch.tensor(outputs(theirs)), torch.tensor(Y))])


def test_a_run_on_a_module_resumes(tmp_path):
    ours, theirs, options = Net(), Net(), SGD | {"epochs": 2}
    jg.fit(ours, POOL, **options, checkpoint=tmp_path / "run", on_epoch=lambda epoch: True)
    jg.fit(ours, POOL, **options, checkpoint=tmp_path / "run")
    train(theirs)
    train(theirs)
    assert_same_state(ours, theirs)
    assert_close(jg.predict(jg.load(tmp_path / "run"), X), outputs(theirs))


def test_an_ensemble_follows_modules_that_fit_many_trains(tmp_path):
    nets = [Net(0), Net(1)]
    ensemble = jg.Ensemble(nets)
    with pytest.raises(ValueError, match="has not seen the rows"):
        jg.save(ensemble, tmp_path / "early")
    jg.predict(ensemble, X, each=True)
    jg.fit_many(nets, POOL, **SGD)
    expected = Net(1)
    train(expected)
    assert_same_state(nets[1], expected)
    mean = (outputs(nets[0]) + outputs(nets[1])) / 2
    jg.save(ensemble, tmp_path / "ensemble")
    assert_close(jg.predict(jg.load(tmp_path / "ensemble"), X), mean)
    assert_close(ensemble(X), mean)
    assert list(jg.grads(ensemble, POOL, loss=LOSS, wrt=nets[1].head.bias)) == [
        "members.1.head.bias"
    ]
    with pytest.raises(ValueError, match="share parameters"):
        jg.fit_many([nets[0], ensemble], POOL, **SGD)


def test_an_ensemble_does_not_train_two_copies_of_a_shared_layer():
    first, second = Net(0), Net(1)
    second.stem = first.stem
    ensemble = jg.Ensemble([first, second])
    with pytest.warns(UserWarning, match="'members.1.stem.weight' are one parameter"):
        assert_close(jg.predict(ensemble, X), (outputs(first) + outputs(second)) / 2)
    with pytest.raises(ValueError, match="would train two copies"):
        jg.fit(ensemble, POOL, **SGD)


def test_direct_calls_and_copies_see_new_weights():
    net, ids = nn.Sequential(nn.Embedding(5, 2), nn.Flatten()), np.arange(40).reshape(20, 2) % 5
    ensemble = jg.Ensemble([net])
    jg.predict(ensemble, ids)
    for use in (
        lambda: ensemble(ids),
        lambda: pickle.loads(pickle.dumps(ensemble))(ids),
        lambda: copy.deepcopy(ensemble)(ids),
        lambda: copy.deepcopy(ensemble.members[0])(ids),
        lambda: jg.to_torch(ensemble.members[0], like=zoo.twin(net))(torch.tensor(ids)).detach(),
    ):
        nn.init.uniform_(net[0].weight)
        assert_close(use(), net(torch.tensor(ids)).detach())


@pytest.mark.slow
def test_a_deep_copy_has_the_present_weights_and_trains_apart():
    net = Net()
    wrapper = jg.standardized(net, X)
    nn.init.uniform_(net.head.weight)
    twin, before = copy.deepcopy(wrapper), outputs(net)
    assert_close(jg.predict(twin, X), jg.predict(wrapper, X))
    jg.fit(twin, POOL, **SGD)
    np.testing.assert_array_equal(outputs(net), before)
    jg.fit(wrapper, POOL, **SGD)
    assert not np.allclose(outputs(net), before)
    assert_close(jg.predict(twin, X), jg.predict(wrapper, X))


def test_a_forward_may_take_the_whole_dict():
    class OfBatch(Net):
        def forward(self, batch):
            return super().forward(batch.pop("a") - batch["b"])

    assert_close(jg.predict(OfBatch(), {"a": 2 * X, "b": X}), outputs(Net()))


def test_an_item_with_its_target_in_the_dict_is_told_where_that_goes():
    for name in ("x", "image"):
        with pytest.raises(TypeError, match=r"a Dataset's item is \(x, y\)"):
            jg.losses(Net(), {name: X, "label": Y}, loss=LOSS)


def test_an_older_torch_converts_chains_and_names_its_version_for_graphs(monkeypatch):
    graph = jg.from_torch(Net(), X)
    monkeypatch.setattr(torch, "__version__", "2.4.1+cpu")
    for call in (
        lambda: jg.predict(Net(), X),
        lambda: jg.from_torch(Net(), X),
        lambda: jg.to_torch(graph, like=Net()),
    ):
        with pytest.raises(ValueError, match=r"torch 2\.4\.1\+cpu.*needs torch 2\.11"):
            call()
    chain = nn.Linear(3, 2)
    back = jg.to_torch(jg.from_torch(chain, X), like=zoo.twin(chain))
    assert_close(outputs(back), outputs(chain))


def test_a_tree_of_modules():
    x, y = table(64, 2)
    make = lambda rngs: nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    tree = jg.fit_tree(make, x, y, max_depth=1, min_points=8, steps=30, learning_rate=0.03)
    error = np.sqrt(np.mean((jg.predict(tree, x)[:, 0] - y) ** 2))
    assert len(tree.nodes) > 1 and error < tree.nodes[0].rmse


def test_an_id_out_of_range_is_named():
    net = nn.Sequential(nn.Embedding(5, 2), nn.Flatten())
    ids = np.arange(40).reshape(20, 2) % 5
    assert_close(jg.predict(net, ids), net(torch.tensor(ids)).detach())
    ids[17, 1] = 5
    with pytest.raises(ValueError, match=r"x has 5 at row 17, column 1.*from 0 to 4"):
        jg.predict(net, ids)
    with pytest.raises(ValueError, match="not below the size of its embedding"):
        jg.predict(nn.Embedding(5, 3), ids[17:])  # The module itself meets it, as it is read.


def test_rows_that_mix_are_refused():
    class TimeFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(2, 1)  # Without batch_first=True.

        def forward(self, x):
            return self.attention(x, x, x)[0][:, -1]

    x = table(16, 6)[0].reshape(16, 3, 2)
    with pytest.raises(ValueError, match=r"'attention'.*depends on the rest of the batch"):
        jg.grad_norms(TimeFirst(), x, x[:, 0])
