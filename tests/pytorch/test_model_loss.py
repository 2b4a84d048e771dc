"""Modules that compute their own loss, and modules that draw in evaluation mode."""

import collections
import dataclasses

import numpy as np
import pytest

import jaxgrad as jg
from tests.pytorch.test_outputs import LABELS, SGD, F, X, by_row, close, nn, same_weights, trained

torch = pytest.importorskip("torch")
data = torch.utils.data

IDS = np.random.default_rng(1).integers(0, 7, (10, 6))
MASKED = np.where(np.arange(6) <= np.arange(10)[:, None] % 5 + 1, IDS, -100)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Both a dict and a record, as Hugging Face's are."""

    loss: object = None
    logits: object = None
    cache: object = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


class Cache:
    def __init__(self, states):
        self.states = states


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def forward(self, input_ids, labels=None):
        h = self.embedding(input_ids).cumsum(1)
        logits, loss = self.head(h), None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return Output(loss, logits, Cache(h))


def own_loss(net, rows):
    return net(torch.tensor(IDS[rows]), torch.tensor(MASKED[rows])).loss


class Classifier(nn.Module):
    """Its target is an argument that it cannot do without."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 2)

    def forward(self, x, y):
        logits = self.linear(x)
        return F.cross_entropy(logits, y), logits


class Vae(nn.Module):
    def __init__(self, has_loss=False):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder, self.has_loss = nn.Linear(4, 4), nn.Linear(2, 4), has_loss

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, 1)
        output = self.decoder(mu + torch.randn_like(mu) * (logvar / 2).exp()), mu, logvar
        return elbo(output, x) if self.has_loss else output


def elbo(output, x):
    recon, mu, logvar = output
    return ((recon - x).square().sum(1) - 0.5 * (1 + logvar - mu**2 - logvar.exp()).sum(1)).mean()


def test_a_rows_score_is_the_models_own_loss_on_a_batch_of_one():
    scores = jg.grad_norms(Language(), {"input_ids": IDS, "labels": MASKED}, loss="model")
    close([scores.loss, scores.norm], by_row(Language(), own_loss))


class Selecting(Language):
    """The layer asks whether its mask is causal, which is no branch on data."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 1, 4, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, input_ids, labels):
        causal, counts = torch.ones(6, 6, dtype=torch.bool).triu(1), labels >= 0
        logits = self.head(self.encoder(self.embedding(input_ids), causal))
        return Output(F.cross_entropy(logits[counts], labels[counts]), logits)


@pytest.mark.slow
def test_the_models_own_loss_may_select_by_a_mask():
    scores = jg.grad_norms(Selecting(), IDS, MASKED, loss="model")
    close([scores.loss, scores.norm], by_row(Selecting(), own_loss))


@pytest.mark.slow
def test_labels_reach_the_model_however_they_are_passed():
    expected, both = by_row(Language(), own_loss)[0], {"input_ids": IDS, "labels": MASKED}
    items = [{"input_ids": a, "labels": b, "id": "text"} for a, b in zip(IDS, MASKED, strict=True)]
    pairs = data.TensorDataset(torch.tensor(IDS), torch.tensor(MASKED))
    ways = [
        (both,),
        (both, "labels"),
        (IDS, MASKED),
        ({"input_ids": IDS}, MASKED),
        (items,),
        (pairs,),
    ]
    for given in ways:
        close(jg.losses(Language(), *given, loss="model"), expected)
    close(jg.losses(Language(), both, loss="model", subset=[4, 1]), expected[[4, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["arrays", "a loader"])
def test_a_step_is_on_the_mean_over_the_batchs_tokens(way):
    net, expected = Language(), trained(Language(), own_loss, 5)
    x, options = {"input_ids": IDS, "labels": MASKED}, SGD
    if way == "a loader":
        pairs = list(zip(torch.tensor(IDS), torch.tensor(MASKED), strict=True))
        x = data.DataLoader(pairs, 4, collate_fn=lambda items: data.default_collate(items))
        options = {"epochs": 2, "optimizer": SGD["optimizer"]}
        expected = trained(net, own_loss, 4)
    history = jg.fit(net, x, loss="model", validation=(IDS[:4], MASKED[:4]), **options)
    same_weights(net, expected)
    close(history.val_loss[-1], own_loss(expected, slice(4)).item())


@pytest.mark.slow
def test_inputs_alone_are_enough_to_validate_on():
    class Autoencoder(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x) - x).square().mean()

    net, x = Autoencoder(X.shape[1], X.shape[1]), torch.tensor(X)
    loader = data.DataLoader(list(x[:7]), 4, collate_fn=torch.stack)
    for rows, held in ((x, x[:7]), (loader, loader)):
        history = jg.fit(net, rows, loss="model", validation=held, epochs=1)
        close(history.val_loss[0], net(x[:7]).item())


@pytest.mark.slow
def test_metrics_read_other_outputs_than_the_loss_does():
    net, x, y = Classifier(), torch.tensor(X), torch.tensor(LABELS)
    metrics = {"accuracy": "accuracy", "f1": "f1", "mine": lambda out, y: out[1].abs().amax(1)}
    options = SGD | {"batch_size": 10, "metrics": metrics}
    history = jg.fit(net, X, LABELS, loss="model", validation=(X, LABELS), **options)
    loss, logits = net(x, y)
    found = logits.argmax(1)
    close(history.val_loss[-1], loss.item())
    close(history.metrics["accuracy"][-1], (found == y).float().mean())
    close(history.metrics["f1"][-1], 2 * (found * y).sum() / (found.sum() + y.sum()))
    close(history.metrics["mine"][-1], logits.abs().amax(1).mean().item())


@pytest.mark.slow
def test_an_epochs_model_predicts_and_goes_back_to_torch():
    net, both, seen = Language(), {"input_ids": IDS, "labels": MASKED}, []
    jg.fit(net, both, loss="model", epochs=1, on_epoch=lambda epoch: seen.append(epoch.model))
    close(jg.predict(seen[0], both), net(torch.tensor(IDS)).logits.detach())
    same_weights(jg.to_torch(seen[0], like=Language()), net)


@pytest.mark.slow
def test_mistakes_with_labels_are_named():
    both = {"input_ids": IDS, "labels": MASKED}
    with pytest.raises(ValueError, match=r"returns output\['logits'\] of shape \(rows, 6, 7\)"):
        jg.losses(Language(), IDS, loss="model")
    with pytest.raises(TypeError, match='pass loss="model"'):
        jg.losses(Language(), both, loss="cross_entropy")
    with pytest.raises(ValueError, match='with loss="model"'):
        jg.predict(Vae(has_loss=True), X)
    with pytest.raises(ValueError, match="a language model shifts them"):
        jg.fit(Language(), both, loss="model", validation=[0], metrics=["accuracy"], epochs=1)
    with pytest.warns(UserWarning, match="given 'labels' as an input"):
        jg.losses(Language(), both, MASKED, loss="cross_entropy")


@pytest.mark.slow
@pytest.mark.parametrize("has_loss", [False, True])
def test_a_vae_trains_to_the_loss_that_pytorch_reaches(has_loss):
    generator = np.random.default_rng(0)
    x = (generator.normal(size=(2000, 2)) @ generator.normal(size=(2, 4))).astype("f4")
    loss_of = lambda net, rows: elbo(net(torch.tensor(x[rows])), torch.tensor(x[rows]))
    net, theirs = Vae(has_loss), Vae()
    optimizer = torch.optim.SGD(theirs.parameters(), 0.01)
    for start in list(range(0, 2000, 100)) * 15:
        optimizer.zero_grad()
        loss_of(theirs, slice(start, start + 100)).backward()
        optimizer.step()
    given = {"loss": "model"} if has_loss else {"y": x, "loss": elbo}
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    history = jg.fit(
        net, x, **given, epochs=15, batch_size=100, optimizer=optimizer, validation=(x, x)
    )
    # Without its noise, the loss would be lower by a third.
    expected = loss_of(theirs, slice(None)).item()
    np.testing.assert_allclose([history.train_loss[-1], history.val_loss[-1]], expected, rtol=0.05)


@pytest.mark.slow
def test_each_row_gets_one_sample_that_no_chunk_changes():
    net, x = Vae(), np.random.default_rng(0).integers(0, 30, (3000, 4)).astype("f4") / 32
    with pytest.warns(UserWarning, match="each row's result is one sample"):
        recon, mu, logvar = jg.predict(net, x)
        close(jg.predict(net, x, subset=[7, 2], chunk_size=3)[0], recon[[7, 2]])
    weight, bias = (each.detach().numpy() for each in net.decoder.parameters())
    noise = (np.linalg.lstsq(weight, (recon - bias).T, rcond=None)[0].T - mu) / np.exp(logvar / 2)
    np.testing.assert_allclose([*noise.mean(0), *(np.cov(noise.T) - np.eye(2)).flat], 0, atol=0.08)
    assert jg.predict(net, x[:5], samples=3)[0].shape == (5, 3, 4)
