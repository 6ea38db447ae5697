"""Lists of samples, graphs and flattened batches in the library: split as one device would train, or refused."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from balanced import BalancedDataParallel, BalancedStep, along, whole

CPUS = ["cpu"] * 3
close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-12)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def shards(*inputs, **named):
    """What each replica is given."""
    seen = []
    BalancedDataParallel(None, nn.Identity(), CPUS).call(lambda _, *a, **k: seen.append(a or k), *inputs, **named)
    return seen


def images(count, ragged=True):
    return [randn(3, 2 + i * ragged, 4) for i in range(count)]


def targets(count):
    return [{"boxes": randn(i % 3, 4), "labels": torch.arange(i % 3)} for i in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_marked_list_is_split_by_entry(count, kind):
    entries = images(count), targets(count), [None if i % 2 else "text" for i in range(count)]
    seen = shards(*(along(0, kind(each)) for each in entries))
    assert len(seen) == min(count, 3)
    close([x for shard in seen for x in shard[0]], entries[0])
    close([x for shard in seen for x in shard[1]], entries[1])
    assert [x for shard in seen for x in shard[2]] == entries[2]


@pytest.mark.parametrize("entries", [images(3, ragged=False), tuple(images(3, ragged=False)), images(7)])
def test_a_marked_list_alone_is_split_by_entry(entries):
    close([x for (shard,) in shards(along(0, entries)) for x in shard], list(entries))


@pytest.mark.parametrize(
    ("rows", "pack"),
    [
        (7, lambda a, b: [along(0, (a, b))]),
        (2, lambda a, b: [along(0, (a, b))]),
        (7, lambda a, b: [along(0, [a, b]), a]),
        (7, lambda a, b: [[along(0, a), along(0, b)]]),
        (7, lambda a, b: [[a, b]]),
        (2, lambda a, b: [[a, b], a]),
        (3, lambda a, b: [(a, b)]),
        (3, lambda a, b: [[a, b], a]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_tensors_that_each_have_the_rows_are_cut(rows, pack):
    a, b = randn(rows, 5, 4), randn(rows, 5, 4)
    seen = shards(*pack(a, b))
    close([torch.cat([shard[0][i] for shard in seen]) for i in (0, 1)], [a, b])


@pytest.mark.parametrize(
    "inputs",
    [
        [images(1)],
        [images(2)],
        [images(7, ragged=False)],
        [images(3, ragged=False), torch.arange(3)],
        [tuple(images(4)), tuple(targets(4))],
        [randn(4, 3, 2, 2), targets(4)],
        [[randn(n, 4) for n in (5, 2, 6)]],
        [[randn(5, 4) for _ in range(7)], torch.arange(7)],
        [list(zip(images(4), targets(4), strict=True))],
    ],
)
def test_an_unmarked_list_of_samples_is_refused(inputs):
    with pytest.raises(ValueError, match=r"balanced\.along\(0"):
        shards(*inputs)


def test_a_short_last_batch_is_read_as_the_earlier_ones_were():
    net = BalancedDataParallel(None, nn.Identity(), CPUS)
    for rows in 8, 3:
        scales = [randn(rows, time, 4) for time in (8, 4, 2)]
        close(net.call(lambda _, each, labels, sizes: each[1], scales, torch.arange(rows), [1, 2, 3]), scales[1])


@pytest.mark.parametrize("values", [[1, 2, 3, 4], [{"n": 1}] * 4, [None, *randn(3, 1)], randn(4).numpy()])
def test_a_list_as_long_as_the_batch_does_not_go_whole_in_silence(values):
    with pytest.warns(UserWarning, match=r"not split by entry.*along"):
        shards(randn(4, 2), values)


@pytest.mark.parametrize("batch", [images(3), tuple(images(6)), [(image, torch.tensor(0)) for image in images(3)]])
def test_a_step_refuses_a_batch_that_is_a_list_of_images(batch):
    with pytest.raises(ValueError, match="may be samples"):
        BalancedStep(Detector(4, 4), lambda model, shard: 1 / 0, torch.optim.SGD, CPUS)(batch)


def test_a_list_that_reads_both_ways_is_named():
    with pytest.warns(UserWarning, match="not split by entry"):
        shards([randn(4, 5) for _ in range(4)], torch.arange(4))


@pytest.mark.parametrize(
    "inputs",
    [
        {"ids": torch.ones(3, 5).long(), "pixel_values": randn(12, 4)},
        {
            "ids": torch.ones(3, 5).long(),
            "patches": randn(10, 4),
            "grid": torch.tensor([[1, 2, 2], [1, 1, 2], [1, 2, 2]]),
        },
        {"points": randn(9, 4), "counts": torch.tensor([2, 3, 4])},
        {"words": torch.ones(9).long(), "offsets": torch.tensor([0, 2, 5])},
        {"x": randn(6, 4), "graph": torch.tensor([0, 0, 1, 1, 1, 2]), "y": randn(3)},
        {"x": randn(6, 4), "edges": torch.tensor([[0, 2, 4], [1, 3, 5]])},
        {"x": randn(3, 5, 4), "targets": torch.ones(15).long()},
    ],
)
def test_a_batch_with_no_common_axis_is_refused(inputs):
    with pytest.raises(ValueError, match="no common axis"):
        shards(**inputs)


class Detector(nn.Linear):
    def forward(self, images):
        boxes = [super(Detector, self).forward(image.mean(0)) for image in images]
        return [{"boxes": each[:2]} for each in boxes], {"size": sum(each.square().sum() for each in boxes)}


@pytest.mark.parametrize(("count", "gpu0_bsz"), [(6, None), (7, 1), (3, None), (5, 0)])
def test_a_detectors_outputs_are_joined(count, gpu0_bsz):
    """With six images a share has as many as an image has boxes."""
    model, batch = Detector(4, 4).double(), images(count)
    (found, losses), (expected, whole_losses) = (
        BalancedDataParallel(gpu0_bsz, model, CPUS)(along(0, batch)),
        model(batch),
    )
    close(found, expected)
    close(losses["size"].sum(), whole_losses["size"])


def test_evaluation_keeps_marks_when_it_divides_a_batch():
    def loss(model, batch):
        return model(batch[0])[1]["size"] * batch[1].sum(), len(batch[0])

    model, batch, table = Detector(4, 4).double(), images(7), randn(3)
    step = BalancedStep(model, loss, torch.optim.SGD, CPUS, split=[1, 1, 1])
    got = step.evaluate([(along(0, batch), whole(table))])["loss"]
    assert got == pytest.approx(loss(model, (batch, table))[0].item() / 7, rel=1e-9)


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric")


def graphs(pyg, nodes):
    each = [pyg.data.Data(x=randn(n, 4), edge_index=torch.randint(n, (2, n + 1)), y=randn(1, 2)) for n in nodes]
    return pyg.data.Batch.from_data_list(each, follow_batch=["x"])


def network(pyg):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.nn.GCNConv(4, 2)

        def forward(self, batch):
            batch = copy.copy(batch)
            batch.state = self.conv(batch.x * batch.scale, batch.edge_index)
            return batch.state, pyg.nn.global_mean_pool(batch.state, batch.x_batch), batch

    return Network().double()


@pytest.mark.parametrize(("nodes", "gpu0_bsz"), [([2, 3] * 3, None), ([1, 4, 2, 5, 3], 1), ([1] * 4, 0), ([3], None)])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_graph_batch_is_split_by_graphs(pyg, nodes, gpu0_bsz):
    """In the first, each share has five nodes, and as many graphs as a node has outputs."""
    model, batch = network(pyg), graphs(pyg, nodes)
    batch.scale = randn(sum(nodes), 1)
    got, expected = BalancedDataParallel(gpu0_bsz, model, CPUS)(batch), model(batch)
    close((*got[:2], got[2].to_dict()), (*expected[:2], expected[2].to_dict()))

    def loss(model, batch):
        return (model(batch)[1] - batch.y).square().sum(), batch.num_graphs

    step = BalancedStep(copy.deepcopy(model), loss, partial(torch.optim.SGD, lr=1), CPUS, gpu0_bsz)
    step(batch)
    torch.div(*loss(model, batch)).backward()
    close(list(step.module.parameters()), [weight - weight.grad for weight in model.parameters()])


def test_heterogeneous_graphs_are_split_too(pyg):
    each = [pyg.data.HeteroData() for _ in range(5)]
    for n, graph in enumerate(each, 1):
        graph["user"].x, graph["item"].x = randn(n, 2), randn(2, 2)
        graph["user", "likes", "item"].edge_index = torch.tensor([[n - 1], [1]])
    seen = [graph for (shard,) in shards(pyg.data.Batch.from_data_list(each)) for graph in shard.to_data_list()]
    close([graph.to_dict() for graph in seen], [graph.to_dict() for graph in each])


def test_what_belongs_to_graphs_but_cannot_be_split_is_refused(pyg):
    batch = graphs(pyg, [2, 3, 4])
    for inputs in (batch, randn(9)), (batch.x, batch.edge_index, batch.batch), (batch.to_data_list(),):
        with pytest.raises(ValueError, match=r"balanced\.along"):
            shards(*inputs)
    batch.table = randn(5)
    with pytest.raises(ValueError, match="table was set on the graph batch after"):
        shards(batch)
