"""torch_geometric's graphs and batches of graphs, known by their methods so that it need not be installed."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from balanced.utils.errors import SplitError

Field = tuple[Any, str]  # the node or edge type (None in a homogeneous graph), and the attribute


def is_graph(value: Any) -> bool:
    """Whether it is a `Data`, a `HeteroData`, or a `Batch` of either."""
    return hasattr(type(value), "edge_stores")


def is_batch(value: Any) -> bool:
    """Whether it is a `Batch` of graphs."""
    return is_graph(value) and hasattr(type(value), "from_data_list")


def _stores(graph: Any) -> dict[Any, Any]:
    return {store._key: store for store in graph.stores}


def fields(graph: Any) -> dict[Field, Any]:
    """Every attribute of a graph or a batch."""
    return {(kind, name): value for kind, store in _stores(graph).items() for name, value in store.items()}


def with_fields(graph: Any, values: dict[Field, Any]) -> Any:
    """A shallow copy of `graph` in which these attributes are replaced."""
    stores = _stores(new := copy.copy(graph))
    for (kind, name), value in values.items():
        stores[kind][name] = value
    return new


def _collate(like: Any, graphs: list[Any]) -> Any:
    names = {name for _, name in fields(like)}
    followed = [name for name in names if {f"{name}_batch", f"{name}_ptr"} <= names]
    base = next(kind for kind in type(like).__mro__ if "from_data_list" in vars(kind))
    return base.from_data_list(graphs, follow_batch=followed)  # type: ignore[attr-defined]


def _added_later(batch: Any, collated: Any) -> dict[Field, Any]:
    """What was set on `batch` after its collation, which torch_geometric drops when it takes graphs out."""
    kept = fields(collated)
    return {field: value for field, value in fields(batch).items() if field not in kept}


def _counts(graph: Any, kind: Any) -> list[int]:
    """The rows that one graph has in an attribute of the graph, of its nodes and of its edges."""
    store = _stores(graph)[kind]
    return [1, *(getattr(store, name, None) or 0 for name in ("num_nodes", "num_edges"))]


def select(batch: Any, indices: list[int]) -> Any:
    """The `Batch` of these graphs."""
    shard = _collate(batch, batch.index_select(indices))
    added = _added_later(batch, shard)
    graphs = batch.to_data_list() if any(isinstance(value, Tensor) for value in added.values()) else []
    for (kind, name), value in added.items():
        if isinstance(value, Tensor) and value.dim():
            readings = zip(*(_counts(graph, kind) for graph in graphs), strict=True)
            fitting = {rows for rows in readings if sum(rows) == len(value)}
            if len(fitting) != 1 or "index" in name:
                raise SplitError(
                    f"{name} was set on the graph batch after its collation, and its shape {tuple(value.shape)} does "
                    "not tell which graph owns which part: set it on each graph, or compute it in forward."
                )
            parts = value.split(list(fitting.pop()))
            added[kind, name] = torch.cat([parts[index] for index in indices])
    return with_fields(shard, added)


def concatenate(batches: Sequence[Any]) -> Any:
    """One `Batch` of the graphs of all `batches`, which are on one device."""
    joined = _collate(batches[0], [graph for batch in batches for graph in batch.to_data_list()])
    added = _added_later(batches[0], joined)
    for field, value in added.items():
        if isinstance(value, Tensor):
            if "index" in field[1] or not value.dim():
                raise ValueError(f"{field[1]} of the returned graph batch cannot be joined: return it on its own.")
            added[field] = torch.cat([fields(batch)[field] for batch in batches])
    return with_fields(joined, added)
