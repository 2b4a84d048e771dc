"""What a forward does with the batch's size and with values: it is read rightly, or refused."""

import copy
import types

import numpy as np
import optax
import pytest

import jaxgrad as jg
from jaxgrad._models.traits import traits_of
from tests.helpers import assert_close, compiles, slow_except

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from jaxgrad._torch import check, live, read, sizes  # noqa: E402
from tests.pytorch import zoo  # noqa: E402
from tests.pytorch.zoo import Net, floats, skip  # noqa: E402

X, Y = floats(3), floats(2)
MANY = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))

OVER_THE_BATCH = {
    "mean": lambda h: h - h.sum(0) * (1 / len(h)),
    "unbiased": lambda h: h / (1 + h.var(0, unbiased=False) * (h.numel() / (h.numel() - 1))),
    "root": lambda h: h - h.sum(0) / h.shape[0] ** 0.5,
    "pairs": lambda h: h + (h @ h.T).view(-1).sum() / (len(h) * (len(h) - 1)),
    "halves": lambda h: torch.cat([h[len(h) // 2 :], h[: len(h) // 2]]),
    "tenth": lambda h: h * (1 + len(h) // 10),
    "at most": lambda h: h - h.sum(0) / min(len(h), 100),
    "first rows": lambda h: h - h[:64, :].sum(0) / len(h[:64, :]),
    "every eighth": lambda h: h - h[::8].mean(),
    "padded": lambda h: nn.functional.pad(h, (0, 0, 0, -len(h) % 8)).mean(0) + h,
    "diagonal": lambda h: (1 - torch.eye(len(h))) @ h / torch.tensor(len(h)),
}


@pytest.mark.parametrize("name", slow_except(["unbiased", "first rows"], OVER_THE_BATCH))
def test_training_mode_is_right_at_sizes_that_were_not_recorded(name):
    net = Net(lambda m, x: m.b(OVER_THE_BATCH[name](m.a(x)) if m.training else m.a(x)))
    model = jg.from_torch(net, X)
    for rows in (21, 300):
        assert_close(model(MANY[:rows].numpy()), net(MANY[:rows]).detach(), rtol=1e-3)


def test_lines_are_found_from_three_sizes_and_floats_stay_floats():
    generator = np.random.default_rng(0)
    for a, b in generator.integers(-50, 2000, (100, 2)).tolist():
        for line in (lambda n: a + b * n, lambda n: (a + b * n) / 8):  # noqa: B023
            found = sizes.generalised({n: (line(n),) for n in (3, 4, 7)})
            assert sizes.agree(sizes.at(found, 4099), (line(4099),))


CONFIG, TABLE = types.SimpleNamespace(batch=37), torch.ones(50, 4)


def is_middling(rows):
    return 40 < rows < 60


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        (lambda h: -h if len(h) == CONFIG.batch else h, 37),
        (lambda h: -h if h.shape == TABLE.shape else h, 50),
        (lambda h: -h if is_middling(len(h)) else h, 41),
        (lambda h: -h if len(h) == 2 * CONFIG.batch else h, 74),
        (lambda h: -h if h.numel() == 200 else h, 50),
        (lambda h: -h if h.shape[0] % 8 == 0 else h, 8),
        (lambda h: -h if h.numel() > 3e5 else h, 131072),
        (lambda h: torch.cat([part - part.mean(0) for part in h.split(64)]), 65),
    ],
)
def test_another_path_for_some_size_is_refused(change, rows):
    with pytest.raises(ValueError, match=f"something else for {rows} rows"):
        jg.from_torch(Net(lambda m, x: m.b(change(m.a(x)) if m.training else m.a(x))), X)


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: jg.standardized(net, X, Y)])
@pytest.mark.parametrize("rows", slow_except([361], [1, 361]))
def test_another_path_for_the_runs_own_batch_size_is_refused(rows, wrap):
    root = rows**0.5  # So the forward names no integer near that size.
    model = wrap(Net(lambda m, x: skip(m, -x if m.training and len(x) ** 0.5 == root else x)))
    jg.fit(model, X, Y, epochs=1, batch_size=4)
    with pytest.raises(ValueError, match=f"something else for {rows} row"):
        jg.fit(model, X, Y, epochs=1, batch_size=rows)


def profiled(h):
    with torch.profiler.record_function("block"):
        return h.tanh()


def asserted(h):
    if not torch.compiler.is_compiling():
        assert h.abs().max().item() < 1e6
    return h


IDIOMS = {
    "profiled": profiled,
    "asserted": asserted,
    "variable": lambda h: h + torch.autograd.Variable(torch.ones(len(h), 4), requires_grad=True),
    "new layer": lambda h: nn.PReLU()(nn.LayerNorm(4)(h)),
    "new parameter": lambda h: h * nn.Parameter(2 * h) + nn.Parameter(torch.ones(len(h), 4)),
    "bfloat16 literal": lambda h: h + torch.tensor(0.3, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("name", slow_except(["asserted", "new parameter"], IDIOMS))
def test_idioms_that_go_round_torchs_usual_calls(name):
    net = Net(lambda m, x: m.b(IDIOMS[name](m.a(x))))
    expected = []
    for x, y in zip(X.split(1), Y.split(1), strict=True):
        gradients = torch.autograd.grad((net(x) - y).square().mean(), [*net.parameters()])
        expected.append(nn.utils.get_total_norm(gradients))
    for _ in range(2):
        assert_close(jg.grad_norms(net, X, Y).norm, torch.stack(expected))


def holds_a_number(m, x):
    m.last = m.a(x) + (m.last.detach() if m.keeps and m.last is not None else 0)
    return m.last


@pytest.mark.parametrize(
    ("forward", "accepted", "refused", "message"),
    [
        (lambda m, x: x / x.shape[m.keeps], 1, 0, "on its size"),
        (lambda m, x: -x if len(x) > 1e3 and m.keeps else x, False, True, "else for 1024 rows"),
        (lambda m, x: -x if len(x) < 2 and m.keeps else x, False, True, "on its size"),
        (holds_a_number, False, True, "'last', which forward keeps"),
    ],
)
def test_a_sibling_that_was_accepted_hides_no_refusal(forward, accepted, refused, message):
    net = Net(forward, keeps=accepted, last=None)
    for _ in range(2):
        assert_close(jg.predict(net, X), copy.deepcopy(net)(X).detach())
    net.keeps = refused
    with pytest.raises(ValueError, match=message):
        jg.predict(net, X)


@pytest.mark.parametrize("reads_a_number", [False, True])
def test_a_branch_behind_is_compiling_is_seen(reads_a_number):
    def forward(m, x):
        most = x.abs().max()
        if not torch.compiler.is_compiling() and (most.item() if reads_a_number else most) > 100:
            x = x / 5
        return skip(m, x)

    with pytest.raises(ValueError, match=r"a branch on data at `if not torch.compiler"):
        jg.predict(Net(forward), X)


def test_a_check_that_a_tracer_may_skip_is_left_out_while_it_is_only_a_check():
    def forward(m, x):
        if not torch.compiler.is_compiling() and x.isnan().any():
            if m.raises:
                raise ValueError("NaN")
            x = -x
        return skip(m, x)

    net = Net(forward, raises=True)
    assert_close(jg.predict(net, X), net(X).detach())
    net.raises = False
    with pytest.raises(ValueError, match="a branch on data"):
        jg.predict(net, X)


@pytest.mark.parametrize("first_padded", [0, 4])
def test_a_short_cut_for_a_full_mask_is_read_the_long_way(first_padded):
    def forward(m, x, mask):
        h = m.a(x) * (m.gain if mask.all() else mask + m.fill * (1 - mask))
        return m.b(h)

    net, mask = Net(forward, gain=1, fill=0), torch.ones(6, 4, dtype=torch.long)
    mask[first_padded:, 2:] = 0
    for net.fill in (0, 3):  # Where the example's mask is full, only the long way reads this.
        assert_close(jg.predict(net, {"x": X, "mask": mask}), net(X, mask=mask).detach())
    net.gain = 2
    with pytest.raises(ValueError, match="a branch on data"):
        jg.predict(net, {"x": X, "mask": mask})


def test_distributions_convert_with_their_validation_on():
    def forward(m, x):
        normal = torch.distributions.Normal(m.a(x), m.a(x).exp()).log_prob(x[:, :1])
        return torch.distributions.MultivariateNormal(normal, 2 * torch.eye(4)).log_prob(m.a(x))

    net = Net(forward)
    assert_close(jg.predict(net, X), net(X).detach())


READING_A_BUFFER = {
    "mask": lambda m, x: m.a(x)[:, m.keep],
    "computed mask": lambda m, x: m.a(x)[:, m.keep.float().cumsum(0) > 1],
    "nonzero": lambda m, x: m.a(x)[:, m.keep.nonzero()[:, 0]],
    "bound": lambda m, x: m.a(x)[:, : m.keep.sum()],
    "literal": lambda m, x: m.a(x) * torch.tensor([m.keep[0], m.keep[1]] * 2),
    "branch": lambda m, x: m.a(x) if m.keep[0] else -m.a(x),
}


@pytest.mark.parametrize("name", slow_except(["mask", "branch"], READING_A_BUFFER))
def test_a_buffer_may_be_read_and_is_read_again_when_it_changes(name):
    net = Net(READING_A_BUFFER[name], {"keep": torch.zeros(4, dtype=torch.bool)})
    for keep in ([1, 0, 1, 0], [0, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 0]):
        net.keep.copy_(torch.tensor(keep))
        assert_close(jg.predict(net, X), net(X).detach())


def test_a_value_that_varies_may_not_be_read():
    def counting(m, x):
        if m.training:
            m.steps += 1
        return skip(m, x) * min(int(m.steps), 100)

    with pytest.raises(ValueError, match=r"'steps', which training changes.*only so in training"):
        jg.fit(Net(counting, {"steps": torch.tensor(500)}), X, Y, epochs=1)
    with pytest.raises(ValueError, match="'tensor', whose result or its shape depends on the data"):
        jg.predict(Net(lambda m, x: x * torch.tensor([x[0, 0]])), X)


def test_a_forward_with_a_generator_of_its_own_is_refused():
    generator = np.random.default_rng(0)
    with pytest.raises(ValueError, match="something else each time it is called"):
        jg.predict(Net(lambda m, x: skip(m, x) * generator.random()), X)


def test_fit_does_not_check_evaluation_mode_again(monkeypatch):
    net, modes, in_torch = Net(lambda m, x: 0.731 * skip(m, x)), [], check.ModeCheck.in_torch
    monkeypatch.setattr(
        check.ModeCheck, "in_torch", lambda c: modes.append(c.training) or in_torch(c)
    )
    jg.predict(net, X)
    jg.fit_many([net, copy.deepcopy(net)], X, Y, epochs=1, validation=[0])
    assert modes == [False, True]


def test_a_module_that_fails_its_check_is_left_as_it_was(tmp_path):
    net = Net(lambda m, x: skip(m, x - x.mean(0)))
    before = copy.deepcopy(net.state_dict())
    for options in ({}, {"checkpoint": tmp_path / "run"}):
        with pytest.raises(ValueError, match="depends on the rest of the batch"):
            jg.fit(net, X, Y, epochs=1, **options)
    assert net.training and not any(tmp_path.iterdir())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: jg.grad_norms(net, X), "A loss needs targets"),
        (lambda net: jg.grad_norms(net, X, Y[:2]), "rows"),
        (lambda net: jg.grad_norms(net, X, Y, wrt="c"), r"wrt='c' matches no.*'a\.weight'"),
        (lambda net: jg.grads(net, X, Y, chunk_size=0), "chunk_size"),
        (lambda net: jg.predict(net, X, progress="yes"), "progress"),
        (lambda net: jg.select(net, X, 7), "only 6 rows"),
        (lambda net: jg.select(net, X, 1, labeled=[9]), "labeled"),
        (lambda net: jg.influence(net, X, Y, on=3), "on must be"),
        (lambda net: jg.fit(net, X, Y, epochs=1, optimizer="adam"), "optax"),
        (lambda net: jg.fit(net, X, Y, epochs=1, frozen_stats="c"), "no running statistics"),
        (lambda net: jg.fit(net, X, Y, epochs=1, sample_weight=[1]), "one number for each"),
        (lambda net: jg.fit(net, X, Y, epochs=1, validation=(X, None)), "A loss needs targets"),
    ],
)
def test_a_wrong_argument_is_reported_before_the_module_runs(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Net(lambda m, x: pytest.fail("The module ran.")))


def test_targets_that_do_not_fit_the_output_are_reported_before_any_check(monkeypatch):
    monkeypatch.delattr(check.ModeCheck, "in_torch")
    with compiles() as seen, pytest.raises(ValueError, match="shape"):
        jg.grad_norms(Net(lambda m, x: 0.377 * skip(m, x)), X, X)
    assert not seen


def test_a_plain_mean_of_batches_is_read_once(monkeypatch):
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2, momentum=None))
    jg.fit(net, X, Y, epochs=1, optimizer=optax.sgd(0.1))
    monkeypatch.delattr(read, "read")
    jg.fit(net, X, Y, epochs=1, optimizer=optax.sgd(0.1))
    assert net[1].num_batches_tracked == 2


def test_only_a_graph_that_cannot_mix_rows_goes_without_the_probe(monkeypatch):
    def may_mix(net, x=X):
        return traits_of(live.graph_of(net, x.numpy(), training=False)).may_mix_rows

    monkeypatch.setattr(live, "_require_passed", lambda *args: None)
    assert not may_mix(nn.Sequential(nn.Conv1d(1, 2, 2), nn.MaxPool1d(2), nn.Flatten()), X[:, None])
    assert not may_mix(Net(lambda m, x: torch.cat([m.a(x).relu() * 2, x.softmax(1)], 1)))
    for mixing in (
        lambda m, x: x - x.mean(0),
        lambda m, x: x.softmax(0),
        lambda m, x: x.softmax(-2),
        lambda m, x: x / len(x),
        lambda m, x: (x.mean(1) * x.mean(1, keepdim=True)).mean(1),
        lambda m, x: x.view(3, -1).mean(1, keepdim=True).view(-1) * x,
        lambda m, x: torch.cat([x, x]).view(-1, 6),
        lambda m, x: F.avg_pool1d(x.view(1, -1), 3, 1, 1).view(-1, 3),
        lambda m, x: x.flip(0),
    ):
        assert may_mix(Net(mixing))
    assert may_mix(*zoo.MODELS["recurrent"]())
