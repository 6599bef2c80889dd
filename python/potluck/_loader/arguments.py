"""Checks the loader's arguments, and resolves them into a plan."""

import importlib.util
import math
import multiprocessing
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potluck import _native
from potluck._loader import base
from potluck._loader.index_map import places_in
from potluck._loader.indices import MAX_SHUFFLED
from potluck._loader.keys import Keys
from potluck._loader.plan import Plan, Share, Workers
from potluck._samples.output import OUTPUTS
from potluck._support import values
from potluck.errors import InvalidArgument

# The window is this large by default, unless that is more than this share of the job's memory.
_WINDOW_BYTES, _WINDOW_SHARE = 1 << 30, 0.125


def _require(holds: object, message: str) -> None:
    if not holds:
        raise InvalidArgument(message)


def _is_whole(value: object, low: float, high: float = math.inf) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and low <= int(value) <= high  # type: ignore[call-overload]


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, base.IterableDataset) or not hasattr(dataset, "__getitem__")


def check_torch_arguments(given: dict[str, Any]) -> None:
    """Refuse what torch refuses or would fail on later, with a message that names the argument."""
    dataset, batch_size, workers = given["dataset"], given["batch_size"], given["num_workers"]
    _require(
        hasattr(dataset, "__getitem__") or hasattr(dataset, "__iter__"),
        f"dataset must have __getitem__ or __iter__, and a {type(dataset).__name__} has neither",
    )
    if isinstance(dataset, base.IterDataPipe):
        raise NotImplementedError("dataset is an IterDataPipe; wrap it in an IterableDataset")
    _require(
        batch_size is None or _is_whole(batch_size, 1, _native.MAX_BATCH_ROWS),
        f"batch_size must be None or from 1 to {_native.MAX_BATCH_ROWS}, not {batch_size!r}",
    )
    _require(_is_whole(workers, 0), f"num_workers must be 0 or more, not {workers!r}")
    timeout, prefetch = given["timeout"], given["prefetch_factor"]
    _require(
        isinstance(timeout, numbers.Real) and float(timeout) >= 0,
        f"timeout must be 0 or more seconds, not {timeout!r}",
    )
    # Half the hub's limit, since requests of an abandoned pass may still be open.
    most = _native.MAX_PREFETCH // 2 // max(workers, 1) - 1
    _require(
        prefetch is None or _is_whole(prefetch, 1, most),
        f"prefetch_factor must be from 1 to {most} with {workers} workers, not {prefetch!r}",
    )
    for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context"):
        _require(workers or not given[name], f"{name} needs num_workers above 0")
    for name in ("collate_fn", "worker_init_fn"):
        _require(given[name] is None or callable(given[name]), f"{name} must be callable")

    used = {
        "shuffle": bool(given["shuffle"]),
        "sampler": given["sampler"] is not None,
        "batch_sampler": given["batch_sampler"] is not None,
        "an iterable dataset": is_stream(dataset),
        "batch_size": batch_size != 1,
        "batch_size=None": batch_size is None,
        "drop_last": given["drop_last"],
    }
    conflicts = {
        "an iterable dataset": ("shuffle", "sampler", "batch_sampler"),
        "sampler": ("shuffle",),
        "batch_sampler": ("batch_size", "shuffle", "sampler", "drop_last"),
        "batch_size=None": ("drop_last",),
    }
    for one, others in conflicts.items():
        for other in others:
            _require(not (used[one] and used[other]), f"{other} cannot be combined with {one}")


def choice(name: str, value: object, *options: str) -> str:
    tidy = value.strip().lower() if isinstance(value, str) else None
    listed = ", ".join(map(repr, options))
    _require(tidy in options, f"{name} must be one of {listed}, not {value!r}")
    return str(tidy)


def seed(value: Any) -> int | None:
    _require(
        value is None or _is_whole(value, -math.inf), f"seed must be an integer, not {value!r}"
    )
    return None if value is None else int(value)


def _affordable_window() -> int:
    return int(_WINDOW_SHARE * _native.memory_bytes())


def window_bytes(value: Any) -> int:
    if value is None:
        return min(_WINDOW_BYTES, _affordable_window())
    return values.window("window", value)


def _output(value: object, pin_memory: bool) -> str:
    default = "torch" if base.HAS_TORCH else "numpy"
    name = default if value is None else choice("output", value, *OUTPUTS)
    _require(
        importlib.util.find_spec(name), f"output={name!r} needs {name}, which is not installed"
    )
    _require(name == "torch" or not pin_memory, f"pin_memory needs output='torch', not {name!r}")
    return name


def executor(value: object, num_workers: int) -> str | None:
    if value is None:
        return None
    name = choice("executor", value, "ray")
    _require(num_workers, "executor='ray' needs num_workers above 0: it runs that many actors")
    _require(
        importlib.util.find_spec("ray"),
        "executor='ray' needs Ray, which is not installed: pip install ray",
    )
    return name


def _keys(given: Mapping[str, Any], stream: bool) -> Keys:
    batches, sampler, generator = given["batch_sampler"], given["sampler"], given["generator"]
    if stream:
        size = 1 if batches is None else batches.batch_size
        return Keys(None, batches is not None, None, size, given["drop_last"], generator)
    if batches is None:
        return Keys(sampler, False, sampler, 1, False, generator)
    if type(batches) is base.BatchSampler:
        return Keys(
            batches, True, batches.sampler, batches.batch_size, batches.drop_last, generator
        )
    return Keys(batches, True, None, 1, False, generator)


def may_reorder(keys: Keys, dataset: Any) -> bool:
    if keys.is_subset_shuffle:
        return places_in(dataset, keys.sampler.indices) is not None
    if keys.draws_with_replacement:
        return 0 < (keys.span or 0) <= MAX_SHUFFLED
    return keys.is_uniform_shuffle


def _order(given: Mapping[str, Any], keys: Keys, stream: bool) -> str:
    if given["order"] is None:
        is_free = given["_stands_for_shuffle"] or not keys.chosen_by
        may_share = given["share"] and given["seed"] is None
        return "any" if may_share and is_free and keys.is_uniform_shuffle else "fixed"
    name = choice("order", given["order"], "any", "fixed", "latest")
    _require(name != "latest" or stream, "order='latest' needs an iterable dataset")
    _require(
        name != "any" or may_reorder(keys, given["dataset"]),
        "order='any' needs a uniform shuffle or independent draws: shuffle=True, a plain "
        "RandomSampler, SubsetRandomSampler or shuffling DistributedSampler, or a "
        "WeightedRandomSampler with replacement",
    )
    _require(
        name == "fixed" or given["seed"] is None,
        f"seed cannot be combined with order={name!r}, whose samples depend on the company",
    )
    return name


def _share(given: Mapping[str, Any]) -> Share | None:
    name, address, window = given["share"], given["endpoint"], window_bytes(given["window"])
    _require(isinstance(address, str | None), f"endpoint must be None or a text, not {address!r}")
    _require(address is None or name, "endpoint needs share=, the name of the feed there")
    if not name or given["replay"] is not None:
        return None
    if address is None:
        address = os.environ.get("POTLUCK_ENDPOINT", "").strip() or None
    endpoint = None if address is None else _native.Endpoint(address)
    return Share(
        name, window, max(window, _affordable_window()), given["window"] is not None, endpoint
    )


def _path(name: str, value: Any, stream: bool) -> Path | None:
    if value is None:
        return None
    is_path = isinstance(value, str | os.PathLike) and "\0" not in str(value) and str(value)
    _require(is_path, f"{name} must be None or a path, not {value!r:.80}")
    _require(not stream, f"{name} needs a map-style dataset: a stream's rows cannot be made again")
    return Path(value).expanduser().absolute()


def resolve(given: Mapping[str, Any]) -> Plan:
    """`given` holds the loader's attributes, as torch's constructor has completed them."""
    stream, count, skips = (
        is_stream(given["dataset"]),
        given["num_workers"],
        given["on_error"] == "skip",
    )
    record, replay = (_path(name, given[name], stream) for name in ("record", "replay"))
    _require(not (record and replay), "record cannot be combined with replay")
    _require(
        not (skips and stream),
        "on_error='skip' needs a map-style dataset, from which to draw substitutes",
    )
    _require(not given["timeout"] or count or given["share"], "timeout needs num_workers above 0")
    keys, collate_fn = _keys(given, stream), given["collate_fn"]
    default_collate = base.default_collate if keys.is_batched else base.default_convert
    workers = Workers(
        count=count,
        executor=given["executor"],
        context=given["multiprocessing_context"] or multiprocessing,
        persistent=given["persistent_workers"],
        prefetch_factor=given["prefetch_factor"] or 2,
        in_order=given["in_order"] or bool(replay),
        timeout=given["timeout"],
    )
    return Plan(
        dataset=given["dataset"],
        is_stream=stream,
        keys=keys,
        order=_order(given, keys, stream),
        is_order_given=given["order"] is not None,
        seed=given["seed"],
        skips_errors=skips and not replay,
        collate_fn=None if collate_fn in (None, default_collate) else collate_fn,
        worker_init_fn=given["worker_init_fn"] if count else None,
        workers=workers,
        share=_share(given),
        vouched=given["fingerprint"],
        output=_output(given["output"], given["pin_memory"]),
        pin_memory=given["pin_memory"],
        pin_memory_device=given["pin_memory_device"],
        record=record,
        replay=replay,
    )
