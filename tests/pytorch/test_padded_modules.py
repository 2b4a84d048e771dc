"""PyTorch modules on rows of different lengths, against one unpadded row at a time."""

import copy

import numpy as np
import optax
import pytest

import jaxgrad as jg
from tests.helpers import assert_close

torch = pytest.importorskip("torch")
nn, cross_entropy = torch.nn, torch.nn.functional.cross_entropy

pytestmark = pytest.mark.slow
LENGTHS = [4, 7, 4, 2, 5, 4, 6, 3]
IDS = [torch.arange(row, row + length) % 8 + 1 for row, length in enumerate(LENGTHS)]
Y = np.arange(8) % 2


class Reader(nn.Module):
    def __init__(self, seed=0, stops=True):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.rnn = nn.Embedding(9, 3), nn.RNN(3, 2, batch_first=True)
        self.stops = stops

    def forward(self, ids, length):
        states, _ = self.rnn(self.words(ids))
        return states[torch.arange(len(ids)), length - 1] if self.stops else states[:, -1]


def test_a_recurrent_net_must_be_read_at_each_rows_own_length():
    net, data = Reader(), jg.Padded({"ids": IDS, "length": LENGTHS})
    expected = []
    for ids, label in zip(IDS, torch.tensor(Y), strict=True):
        loss = cross_entropy(net(ids[None], torch.tensor([len(ids)])), label[None])
        expected.append(sum(g.square().sum() for g in torch.autograd.grad(loss, net.parameters())))
    assert_close(jg.grad_norms(net, data, Y, loss=cross_entropy).norm ** 2, expected)
    with pytest.raises(ValueError, match=r"Padding changes the results.*last state"):
        jg.predict(Reader(stops=False), data)


class Encoder(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words = nn.Embedding(9, 2, padding_idx=0)

    def forward(self, ids):
        h = self.words(ids) * (ids != 0)[..., None]
        return h + 1, h.sum(1)


def test_each_output_of_each_member_ends_where_its_row_does():
    nets = Encoder(0), Encoder(1)
    ensemble = jg.Ensemble(nets)
    for rows in (IDS, IDS[2:]):  # It is not bound to the length that it saw first.
        by_position, pooled = jg.predict(ensemble, jg.Padded(rows))
        for row, ids in enumerate(rows):
            own = [
                sum(each)[0].detach() / 2
                for each in zip(*(net(ids[None]) for net in nets), strict=True)
            ]
            assert_close(by_position[row, : len(ids)], own[0])
            assert_close(pooled[row], own[1])
            assert not by_position[row, len(ids) :].any()


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(9, 9)

    def forward(self, ids, labels):
        logits = self.words(ids)
        return {"loss": cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}


def test_a_models_own_loss_trains_as_on_padded_batches():
    net, columns = NextToken(), {"ids": IDS, "labels": IDS}
    data = jg.Padded(columns, fill={"labels": -100})
    expected = [net(ids[None], ids[None])["loss"].item() for ids in IDS]
    assert_close(jg.losses(net, data, loss="model"), expected)
    with pytest.raises(ValueError, match=r"fill=\{'labels': -100\}"):
        jg.losses(net, jg.Padded(columns), loss="model")

    twin = copy.deepcopy(net)
    batch = [nn.utils.rnn.pad_sequence(IDS, True, fill) for fill in (0, -100)]
    twin(*batch)["loss"].backward()
    history = jg.fit(net, data, loss="model", epochs=1, optimizer=optax.sgd(1.0), validation=data)
    assert_close(net.words.weight.detach(), (twin.words.weight - twin.words.weight.grad).detach())
    assert_close(history.val_loss, [net(*batch)["loss"].item()])


class Normalised(nn.Module):
    def __init__(self, pools_first):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.norm, self.pools_first = nn.Embedding(9, 2), nn.BatchNorm1d(2), pools_first

    def forward(self, ids):
        h, keep = self.words(ids).mT, (ids != 0)[:, None]
        return self.norm((h * keep).sum(2)) if self.pools_first else (self.norm(h) * keep).sum(2)


def test_batch_norm_must_not_count_the_padding():
    net, options = Normalised(pools_first=True), {"epochs": 1, "loss": cross_entropy}
    sums = torch.stack([net.words(ids).sum(0) for ids in IDS]).detach()
    jg.fit(net, jg.Padded(IDS), Y, **options)
    assert_close(net.norm.running_mean, 0.1 * sums.mean(0))
    with pytest.raises(ValueError, match=r"BatchNorm's statistics.*frozen_stats"):
        jg.fit(Normalised(pools_first=False), jg.Padded(IDS), Y, **options)
