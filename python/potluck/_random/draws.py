"""Finds out whether a call consumes random numbers, or only draws after seeding itself.

Most generators show a draw in their state. OpenCV's cannot report its state, and a new generator
without a seed is gone by the end of the call, so the functions that use those are intercepted.
"""

import collections
import copy
import functools
import random
import sys
from collections.abc import Callable, Iterable
from os import urandom
from types import FrameType
from typing import Any, NamedTuple

from potluck._random.generators import (
    NUMPY,
    PYTHON,
    TORCH,
    Generator,
    Generators,
    Place,
    is_stateless,
)
from potluck._support.interception import Alias, Function, Interception, muted

# With this many, a result that depends on the toss of a coin is all but sure to show it.
_TRIED_SEEDS = 12


class SeededStates(NamedTuple):
    """How a call that seeds itself leaves the generators. Entries of the cache hold this."""

    states: dict[Place, Any]
    opencv_calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]]


class OpenCvWatch:
    """Listens to the calls of OpenCV's generator from `start()` on."""

    def __init__(self) -> None:
        self.is_seeded = False
        """Whether the code has set a seed since this was last cleared."""
        self.has_drawn = False
        """Whether the code has ever drawn without having set a seed first."""
        self.calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] | None = None
        """The calls since the last seed. They are collected only if this is set to a list."""

    def start(self, aliases: Iterable[Alias] = ()) -> None:
        OPENCV.add(self, aliases)

    def note(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.is_seeded |= name == "setRNGSeed"
        self.has_drawn |= not self.is_seeded
        if self.calls is not None and self.is_seeded:
            earlier = [] if name == "setRNGSeed" else self.calls
            self.calls = [*earlier, copy.deepcopy((name, arguments, options))]


class DrawWatch:
    """Watches the global generators and `held` ones during the `with` block."""

    def __init__(self, held: list[Any], aliases: Iterable[Alias] = ()) -> None:
        self.consumed: list[Generator] = []
        """The generators whose numbers the block has used, from the state that it found them in."""
        self.generators = Generators(held, with_devices=True)
        self._held, self._aliases = held, aliases
        self._signatures = self.generators.signatures()
        self._seeded: set[Place] = set()
        self._opencv = OpenCvWatch()
        self._opencv.calls = []
        # A generator without a state shows no draw, so every call may have drawn from it.
        self._entropy_uses = sum(map(is_stateless, held))
        self._has_worker_seed = False
        self._unseeded: dict[int, tuple[random.Random, object]] = {}
        self.new_generators: dict[random.Random, str] | None = None
        """Python's generators that the block has seeded, each with the module that did so. They
        are collected only if this is set to a dict."""
        self.numpy_seeds = collections.Counter[str]()
        """For each module, how many of NumPy's generators it has had seeded by the system."""

    def __enter__(self) -> "DrawWatch":
        SEEDERS.add(self, self._aliases)
        self._opencv.start(self._aliases)
        return self

    def __exit__(self, *_: object) -> None:
        OPENCV.remove(self._opencv)
        SEEDERS.remove(self)
        self._note_consumption()

    def is_for(self, held: list[Any], aliases: Iterable[Alias]) -> bool:
        """Whether it watches just these. If it has seen no draw and no seed, it can be used for
        the very next block too, which saves taking the signatures again."""
        return aliases is self._aliases and list(map(id, held)) == list(map(id, self._held))

    def source(self) -> str | None:
        """What the block took random numbers from, if anything."""
        if self.consumed:
            kind = type(self.consumed[0].source)
            return f"a {kind.__module__.partition('.')[0]}.{kind.__name__}"
        if self._opencv.has_drawn:
            return "OpenCV's generator"
        if self._has_worker_seed:
            return "the worker's seed"
        return "a generator without a seed" if self._entropy_uses or self._unseeded else None

    def can_try_seeds(self) -> bool:
        """False if the block drew from OpenCV, whose generator `depends_on_seed` could not
        restore."""
        return bool(self.consumed) and not self._opencv.has_drawn

    def seeded_states(self) -> SeededStates | None:
        states = {place: self.generators[place].get_state() for place in self._seeded}
        calls = self._opencv.calls or []
        return SeededStates(states, calls) if states or calls else None

    def _note_consumption(self) -> None:
        for place in self.generators.moved_since(self._signatures):
            if place not in self._seeded:
                self.consumed.append(self.generators[place])

    def _note_new_state(self, place: Place | None, is_seed: bool) -> None:
        """A generator that is put back as it was found no longer counts as seeded."""
        self._seeded = self._seeded - {place} | set(self.generators.moved_since(self._signatures))
        if is_seed and place and place in self.generators:
            self._seeded.add(place)


def replay(seeded: SeededStates, held: list[Any]) -> bool:
    """Leaves the generators as the call itself would have. False if this process lacks some."""
    generators = Generators(held, with_devices=True)
    if seeded.states.keys() - generators or (seeded.opencv_calls and "cv2" not in sys.modules):
        return False
    # A cached function that this one is called from must hear that they were seeded.
    with muted(False):
        for place, state in seeded.states.items():
            _set_state(place, True, generators[place].set_state, state)
        for name, arguments, options in seeded.opencv_calls:
            getattr(sys.modules["cv2"], name)(*arguments, **options)
    return True


def depends_on_seed(held: list[Any], differs: Callable[[], str | None]) -> str | None:
    """Calls `differs` under several seeds, and returns the first difference that it reports."""
    generators = Generators(held, with_devices=True)
    with generators.restored():
        for seed in range(_TRIED_SEEDS):
            for generator in generators.values():
                generator.seed(seed)
            if found := differs():
                return found
    return None


def _set_state(
    place: Place | None, is_seed: bool, original: Function, /, *arguments: Any, **options: Any
) -> Any:
    """`place` is that of the generator, if it is known."""
    listeners = SEEDERS.listeners()
    for draws in listeners:
        draws._note_consumption()
    result = original(*arguments, **options)
    for draws in listeners:
        draws._note_new_state(place, is_seed)
    return result


def _seed(place: Place, original: Function, /, *arguments: Any, **options: Any) -> Any:
    if next(iter([*arguments, *options.values()]), None) is None:
        _note_entropy(SEEDERS.listeners(), 1)
    return _set_state(place, True, original, *arguments, **options)


def _seed_instance(
    original: Function, /, generator: random.Random, a: Any = None, *rest: Any, **options: Any
) -> Any:
    listeners = SEEDERS.listeners()
    for draws in listeners:
        # `Random()` followed at once by `seed(3)` has made no use of the system's seed.
        _, state = draws._unseeded.get(id(generator), (None, None))
        if state and state == generator.getstate():
            del draws._unseeded[id(generator)]
    result = _set_state(None, True, original, generator, a, *rest, **options)
    for draws in listeners if a is None else ():
        draws._unseeded[id(generator)] = generator, generator.getstate()
    for draws in listeners:
        if draws.new_generators is not None:
            draws.new_generators[generator] = _module_of(sys._getframe(2))
    return result


def _module_of(caller: FrameType) -> str:
    """The module that has made a call, maybe through the constructor of `random.Random`."""
    while (name := caller.f_globals.get("__name__")) == "random" and caller.f_back:
        caller = caller.f_back
    return str(name)


def _note_entropy(listeners: list[DrawWatch], uses: int) -> None:
    for draws in listeners:
        draws._entropy_uses += uses


def _take_entropy(original: Function, /, *arguments: Any, **options: Any) -> Any:
    # Other threads take entropy for reasons of their own, such as authenticating a connection.
    _note_entropy(SEEDERS.own_listeners(), 1)
    return original(*arguments, **options)


class _NumpySeed(int):
    """`RandomState(3)` first seeds itself from the system, and drops that seed unused. A seed that
    is dropped before the instruction that asked for it has ended is not counted."""

    listeners: list[DrawWatch]
    instruction: tuple[int, int]
    module: str

    def count(self, uses: int) -> None:
        _note_entropy(self.listeners, uses)
        for draws in self.listeners:
            draws.numpy_seeds[self.module] += uses

    def __del__(self) -> None:
        frame = sys._getframe().f_back
        if frame and (id(frame), frame.f_lasti) == self.instruction:
            self.count(-1)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _numpy_seed(_: Function, /, bits: int) -> int:
    seed, caller = _NumpySeed.from_bytes(urandom(bits // 8), "little"), sys._getframe(2)
    seed.listeners, seed.instruction = SEEDERS.listeners(), (id(caller), caller.f_lasti)
    seed.module = _module_of(caller)
    seed.count(1)
    return seed


class _WorkerInfo:
    """Stands for a worker's info, whose seed is drawn anew for each epoch."""

    def __init__(self, info: object) -> None:
        self._info = info

    def __getattr__(self, name: str) -> Any:
        for draws in SEEDERS.listeners() if name == "seed" else ():
            draws._has_worker_seed = True
        return getattr(object.__getattribute__(self, "_info"), name)


def _worker_info(original: Function, /) -> Any:
    info = original()
    return _WorkerInfo(info) if info is not None and SEEDERS.listeners() else info


def _use_opencv(original: Function, /, *arguments: Any, **options: Any) -> Any:
    for listener in OPENCV.listeners():
        listener.note(original.__name__, arguments, options)
    return original(*arguments, **options)


SEEDERS = Interception[DrawWatch](
    {
        functools.partial(_seed, PYTHON): ["random:seed"],
        functools.partial(_seed, NUMPY): ["numpy.random:seed"],
        functools.partial(_seed, TORCH): ["torch:manual_seed", "torch.random:manual_seed"],
        functools.partial(_set_state, PYTHON, False): ["random:setstate"],
        functools.partial(_set_state, NUMPY, False): ["numpy.random:set_state"],
        functools.partial(_set_state, TORCH, False): [
            "torch:set_rng_state",
            "torch.random:set_rng_state",
        ],
        functools.partial(_set_state, None, False): [
            "torch.cuda:manual_seed",
            "torch.cuda:manual_seed_all",
            "torch.cuda:set_rng_state",
        ],
        _seed_instance: ["random:Random.seed"],
        _numpy_seed: ["numpy.random.bit_generator:randbits"],
        _worker_info: ["potluck:get_worker_info", "torch.utils.data:get_worker_info"],
        # In a worker, torch's initial seed changes with every epoch, like a seed from the system.
        _take_entropy: ["os:urandom", "random:_urandom", "torch:initial_seed", "torch:seed"],
    }
)
OPENCV = Interception[OpenCvWatch](
    {
        _use_opencv: [
            f"cv2:{name}"
            for name in ("setRNGSeed", "randu", "randn", "randShuffle", "kmeans", "grabCut")
        ]
    }
)
