"""The harness gives each device its own samples, whatever the collate function returns."""

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import ConcatDataset, Subset, default_collate

from balanced.base_strategy import Setup
from balanced.comm.world import World
from balanced.core.batch import Samples, cut
from balanced.core.split import Chunker, Splitter
from balanced.strategies.dp import torch_dp
from balanced.strategies.main_device import MainDeviceStrategy
from balanced.training.loading.loader import Loader
from balanced.training.loading.order import Order
from balanced.training.loading.source import Source
from balanced.utils.torch_internals import expose_parameters
from tests.support import collated
from tests.support.scenarios import assert_same_state


def plain_loop(run, collate, samples="sequences", task="per_sample"):
    """Compares a run of `collated.job` with the same steps on whole batches."""
    data, join, task = getattr(collated, samples)(), getattr(collated, collate), getattr(collated, task)
    batches = [join(data[start : start + 6]) for start in range(0, len(data), 6)]
    if collate == "square_mask":
        batches = [({**x, "mask": x["mask"].double()}, y) for x, y in batches]
    compare(run, lambda: collated.Pooling(collate), batches, task)


def compare(run, build, batches, task):
    torch.manual_seed(0)
    model = build().double()
    settings = OmegaConf.load(run.folder / "config.yaml").optimizer
    optimizer = torch.optim.SGD(model.parameters(), **{k: v for k, v in settings.items() if not k.startswith("_")})
    for batch in batches * 2:
        optimizer.zero_grad()
        torch.div(*task(model, batch)).backward()
        optimizer.step()
    assert_same_state(run.weights, model.state_dict())
    losses, counts = zip(*(task(model.eval(), batch) for batch in batches), strict=True)
    assert run.summary["val_loss"] == pytest.approx(sum(losses).item() / sum(counts), rel=1e-9)


@pytest.fixture
def run(train, tmp_path):
    return lambda *arguments, **options: train(*collated.job(tmp_path, *arguments, **options))


@pytest.mark.parametrize("strategy", ["parallel=balanced", "parallel=balanced_gather"])
@pytest.mark.parametrize("collate", ["as_lists", "time_major", "flattened", "square_mask", "as_graphs", "padded"])
def test_any_collation_trains_as_on_one_device(run, collate, strategy):
    if collate == "as_graphs":
        pytest.importorskip("torch_geometric")
    result = run(collate, strategy, "parallel.gpu0_bsz=1")
    plain_loop(result, collate)
    assert "Warning" not in result.err


@pytest.mark.parametrize(
    "settings",
    [
        "parallel=single trainer.accumulate=2",
        "parallel=dp trainer.accumulate=2",
        "parallel=ddp parallel.gpu0_bsz=2 parallel.devices=[cpu,cpu] trainer.accumulate=2",
        "parallel=balanced parallel.gpu0_bsz=0 trainer.workers=1",
        "parallel=balanced parallel.gpu0_bsz=auto",
        "parallel=balanced_gather parallel.gpu0_bsz=auto",
    ],
)
def test_lists_under_other_settings(run, settings):
    plain_loop(run("as_lists", *settings.split()), "as_lists")


@pytest.mark.parametrize("strategy", ["single", "balanced", "balanced_gather"])
def test_recovery_collates_smaller_shards(run, strategy):
    result = run("time_major", f"parallel={strategy}", "trainer.check=false", most=1)
    plain_loop(result, "time_major")
    assert result.summary["accumulate"] > 1


def test_rows_that_add_up_to_the_batch_size_by_chance(run):
    plain_loop(run("flattened", samples="patches"), "flattened", "patches")


def test_a_list_that_the_task_makes_of_rows_is_refused_where_the_model_is_wrapped(train, tmp_path):
    settings = "parallel=balanced_gather", "model.kind=as_lists"
    run = train(*collated.job(tmp_path, "padded", *settings, task="unstacking"), ok=False)
    run.refused("inputs['args'][0]", "parallel=balanced")


def test_a_loss_over_the_whole_batch_stays_on_device_0(run):
    result = run("two_views", "parallel=balanced_gather", task="contrastive")
    plain_loop(result, "two_views", task="contrastive")


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "dp", "ddp"])
def test_a_torchvision_detector(run, strategy):
    pytest.importorskip("torchvision")
    settings = f"parallel={strategy}", "model._target_=tests.support.collated.detector", "~model.kind", "~model.most"
    result = run("zipped", *settings, "parallel.gpu0_bsz=1", samples="scenes", task="detection")
    double = [(x.double(), {**y, "boxes": y["boxes"].double()}) for x, y in collated.scenes()]
    compare(result, collated.detector, [collated.zipped(double[:6]), collated.zipped(double[6:])], collated.detection)
    assert result.err.count("Warning") == (strategy == "dp")  # which cannot honour gpu0_bsz


def mixup(samples):
    (x, y), share, order = collated.padded(samples), torch.rand(()).item(), torch.randperm(len(samples))
    return share * x + (1 - share) * x[order], y, y[order], share


def masked(samples):
    x, y = collated.padded(samples)
    return x * (torch.rand_like(x) < 0.5), y, ["text"] * len(y)


def emptying(samples):
    return default_collate([sample.pop("y") for sample in samples])


def beside(extra):
    return lambda samples: (*collated.padded(samples), extra(len(samples)))


@pytest.mark.parametrize(
    ("collate", "is_cut"),
    [
        (collated.padded, True),
        (mixup, True),
        (masked, True),
        (beside(torch.arange), False),
        (beside(torch.randperm), False),
        (beside(lambda n: torch.ones(n, n)), False),
        (beside(lambda n: n), False),
        (beside(lambda n: [1] * n), False),
    ],
)
def test_only_a_row_per_sample_is_cut_and_then_has_the_plain_collations_bits(collate, is_cut):
    source = Source(collated.sequences(), collate, torch.float64)
    batch = source.divisible(range(6), seed=5)
    assert isinstance(batch, Samples) != is_cut
    if is_cut:
        torch.manual_seed(5)
        assert torch.equal(batch[0], collate(collated.sequences()[:6])[0])


def test_trying_a_collate_function_spoils_no_sample():
    source = Source([{"y": i} for i in range(4)], emptying, torch.float32)
    assert source.divisible(range(4), 0).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [2, 6])
def test_a_dataset_that_returns_whole_batches(size):
    data = collated.Prebatched(9)
    x, y = cut(Source(data, data.collate, torch.float32).divisible(range(size), 0), slice(1, 2), size)
    assert torch.equal(x, data.x[1:2].T) and torch.equal(y, data.y[1:2])


def loaded(source, workers=0, rank=0, ranks=1, start=0):
    order = Order(len(source), 6, 0, shuffle=False)
    steps = range(start, order.steps_per_epoch)
    return [batch for batch, _ in Loader(source, order, steps, World(rank, ranks), Splitter(2), workers, False)]


def test_a_random_shard_is_the_same_whether_it_was_collated_ahead_or_not():
    def noisy(samples):
        return [x + torch.randn(()) for x in samples]

    source = Source(collated.Drawing(), noisy, torch.float64)
    ahead, late = loaded(source, workers=1)[1], loaded(source)[1]
    assert set(ahead.ready) == {(0, 3), (3, 6)}
    late.ready.clear()
    state = torch.get_rng_state()
    torch.testing.assert_close(cut(late, slice(3, 6), 6), cut(ahead, slice(3, 6), 6), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_datasets_own_generators_follow_the_step_and_never_repeat():
    def draws(**options):
        wrapped = Subset(ConcatDataset([collated.Drawing()]), range(24))
        return torch.cat(loaded(Source(wrapped, default_collate, torch.float64), **options))

    alone, ranks = draws(), torch.cat([draws(rank=rank, ranks=2) for rank in (0, 1)])
    assert alone.unique().numel() == ranks.unique().numel() == 24 * 5
    assert torch.equal(draws(workers=2), alone) and torch.equal(draws(start=2), alone[12:])


def test_torchs_replicas_get_their_parameters_back():
    layer = torch.nn.Linear(2, 2)
    replica = layer._replicate_for_data_parallel()
    replica.weight = weight = layer.weight * 1
    replica._former_parameters = {"weight": weight}
    assert not list(replica.parameters())
    expose_parameters(replica)
    assert next(replica.parameters()) is weight


@pytest.mark.gpu
def test_a_model_finds_its_parameters_under_torchs_data_parallel():
    model, gpus = collated.Pooling("padded").double(), [torch.device("cuda:0")] * 2
    model.register_forward_pre_hook(lambda replica, args: args[0].to(next(replica.parameters())))
    strategy = torch_dp(Setup(model, collated.per_sample, torch.optim.SGD, gpus, Chunker(2)))
    batch = collated.padded(collated.sequences()[:6])
    expected = collated.per_sample(model, [t.cuda() for t in batch])[0].item()
    assert strategy.train(batch, 6).read()["loss"] == pytest.approx(expected, rel=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "ddp"])
@pytest.mark.parametrize("collate", ["as_lists", "as_graphs"])
def test_lists_and_graphs_on_a_gpu(run, collate, strategy):
    if collate == "as_graphs":
        pytest.importorskip("torch_geometric")
    settings = f"parallel={strategy} parallel.devices=[cuda:0,cpu,cuda:0] parallel.gpu0_bsz=1 trainer.workers=1"
    plain_loop(run(collate, *settings.split()), collate)


@pytest.mark.two_gpus
def test_single_makes_its_gpu_current():
    def task(model, batch):
        return model(batch.cpu().cuda()).sum(), len(batch)

    setup = Setup(torch.nn.Linear(2, 1), task, torch.optim.SGD, [torch.device("cuda:1")], Splitter(1))
    strategy = MainDeviceStrategy(setup)
    assert strategy.train(torch.ones(3, 2), 3).read()["count"] == strategy.evaluate(torch.ones(3, 2), 3).read()["count"]
    assert torch.cuda.current_device() == 0
