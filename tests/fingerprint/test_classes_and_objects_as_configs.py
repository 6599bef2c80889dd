"""Configs that are classes, plain objects or `ml_collections` dicts, and the owners of methods."""

import contextlib
import sys
import textwrap
from types import ModuleType

import pytest
from fingerprints import digest, script, watched_fingerprint

from potluck._fingerprint import ConfigWatch, first_difference

IMPORTS = """
import abc, copy, dataclasses, functools, inspect, operator, pickle, types, typing
import ml_collections
"""
# A trial's values are written into the source, as they are when a notebook is edited and run again.
CLASSES = {
    "class": "class CFG:\n size = SIZE\n lr = RATE\ncfg = CFG",
    "class of any name": "class G:\n size = SIZE\n lr = RATE\ncfg = G",
    "class that is filled in later": "class CFG: pass\ncfg = CFG; cfg.size = SIZE; cfg.lr = RATE",
    "subclass": "class Base:\n size = SIZE\n lr = RATE\nclass Trial(Base): epochs = 3\ncfg = Trial",
    "abstract class": "class CFG(abc.ABC):\n size = SIZE\n lr = RATE\ncfg = CFG",
    "class with a method": "class CFG:\n size = SIZE\n lr = RATE\n"
    " @classmethod\n def step(cls): return cls.lr * RATE\ncfg = CFG",
    "dataclass that is not called": "@dataclasses.dataclass\n"
    "class Config:\n size: int = SIZE\n lr: int = RATE\ncfg = Config",
}
OBJECTS = {
    "instance with the class's values": "class CFG:\n size = SIZE\n lr = RATE\ncfg = CFG()",
    "instance": "class A:\n def __init__(self): self.size, self.lr = SIZE, RATE\ncfg = A()",
    "instance with methods": "class TrainConfig:\n"
    " def __init__(self, size=SIZE, lr=RATE): self.size, self.lr = size, lr\n"
    " def __getitem__(self, name): return getattr(self, name)\n"
    " def __repr__(self): return f'{self.size} {self.lr}'\n"
    " def step(self): return self.lr\ncfg = TrainConfig()",
    "instance with slots": "class A:\n __slots__ = 'size', 'lr'\n"
    " def __init__(self): self.size, self.lr = SIZE, RATE\ncfg = A()",
    "instance with properties": "class A:\n size = property(lambda _: SIZE)\n"
    " lr = property(lambda _: RATE)\ncfg = A()",
    "dataclass": "@dataclasses.dataclass\nclass A:\n size: int = SIZE\n lr: int = RATE\ncfg = A()",
    "frozen dataclass": "@dataclasses.dataclass(frozen=True, slots=True)\n"
    "class A:\n size: int = SIZE\n lr: int = RATE\ncfg = A()",
    "ConfigDict": "cfg = ml_collections.ConfigDict({'size': SIZE, 'lr': RATE}).lock()",
    "FrozenConfigDict": "cfg = ml_collections.FrozenConfigDict({'size': SIZE, 'lr': RATE})",
    "ConfigDict with references": "cfg = ml_collections.ConfigDict({'a': SIZE, 'lr': RATE})\n"
    "cfg.size = cfg.get_ref('a') * 1",
}
CONFIGS = CLASSES | OBJECTS
DATASET = """
NAME = "lr"
def size_of(settings): return settings.size
def by_default(settings=cfg): return settings.size
def by_keyword(*, settings=cfg): return settings.size
bound = functools.partial(size_of, settings=cfg)
class Dataset:
    def __init__(self, cfg=cfg): self.cfg = cfg
    def __call__(self): return {read}
dataset = Dataset(cfg)
"""


@pytest.fixture(autouse=True)
def main(monkeypatch):
    """Pickle looks for a script's classes here."""
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))


def trial(source, size=1, rate=1):
    """The dataset's fingerprint, and its sample or None."""
    source = textwrap.dedent(source).replace("SIZE", str(size)).replace("RATE", str(rate))
    dataset = script(IMPORTS + source + "\nimport __main__; vars(__main__).update(globals())")
    found = digest(dataset, audited=True, read=lambda it: str(it()))
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        return found, str(dataset())
    return found, None


def assert_only_the_size_counts(source):
    first, other_rate, other_size = trial(source), trial(source, rate=2), trial(source, size=2)
    assert first == other_rate
    assert first[0] != other_size[0] and first[1] != other_size[1]


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_only_what_is_read_counts(config):
    reads = "self.cfg.size, cfg.size, size_of(self.cfg), size_of(cfg), by_default(), by_keyword()"
    reads += ", bound(), getattr(cfg, 'absent', 0), bool(cfg), isinstance(cfg, typing.Mapping)"
    assert_only_the_size_counts(config + DATASET.format(read=reads))


HIDDEN_READS = [
    "getattr(self.cfg, NAME)",
    "self.cfg[NAME]",
    "self.cfg.get(NAME)",
    "self.cfg.step()",
    "getattr(self.cfg, 'pets'[::-1])()",
    "operator.attrgetter(NAME)(self.cfg)",
    "('{0.%s}' % NAME).format(self.cfg)",
    "vars(self.cfg)[NAME]",
    "self.cfg.__dict__[NAME]",
    "[getattr(self.cfg, it) for it in dir(self.cfg) if it == NAME]",
    "dict(inspect.getmembers(self.cfg))[NAME]",
    "inspect.getattr_static(self.cfg, NAME) + 0",
    "object.__getattribute__(self.cfg, NAME)",
    "type.__getattribute__(self.cfg, NAME)",
    "getattr(copy.copy(self.cfg), NAME)",
    "getattr(copy.deepcopy(self.cfg), NAME)",
    "getattr(pickle.loads(pickle.dumps(self.cfg)), NAME)",
    "repr(self.cfg).partition(' at ')[0]",
    "dataclasses.asdict(self.cfg)",
    "getattr(dataclasses.replace(self.cfg), NAME)",
    "[it.default for it in dataclasses.fields(self.cfg)]",
    "getattr(self.cfg(), NAME)",
    "getattr(object.__new__(self.cfg), NAME)",
    "getattr(type('Derived', (self.cfg,), {}), NAME)",
    "getattr(types.new_class('Derived', (self.cfg,)), NAME)",
    "getattr(self.cfg.__bases__[0], NAME)",
    "vars(self.cfg.mro()[-2])[NAME]",
    "getattr(self.cfg.__class__, NAME) + 0",
    "getattr(self.cfg.__class__(), NAME)",
    "getattr((lambda it: type(it))(self.cfg), NAME) + 0",
    "vars(next(map(type, [self.cfg])))[NAME] + 0",
    "getattr(next(map(type, [self.cfg]))(), NAME)",
    "self.cfg.to_dict()",
    "self.cfg.to_json()",
    "self.cfg._fields[NAME]",
    "self.cfg.get_ref(NAME).get()",
    "self.cfg.as_configdict()[NAME]",
    "dict(**self.cfg)",
    "ml_collections.ConfigDict(self.cfg)[NAME]",
    "self.cfg == ml_collections.FrozenConfigDict({'size': 1, NAME: 1})",
]


@pytest.mark.parametrize("read", HIDDEN_READS)
def test_an_entry_counts_however_it_is_read(read):
    """Each way to read works on some kinds of config only."""
    kinds_that_differ = 0
    for name, config in CONFIGS.items():
        first, second = (trial(config + DATASET.format(read=read), rate=it) for it in (1, 2))
        kinds_that_differ += first[1] != second[1]
        assert first[0] != second[0] or first[1] == second[1], name
    assert kinds_that_differ


BESIDE = {
    "an instance in a list": "others = [CFG()]\nread = lambda: getattr(others[0], NAME)",
    "an instance in a table": "others = [CFG() for _ in range(300)]\n"
    "read = lambda: getattr(others[-1], NAME)",
    "a base's constructor": "class A:\n def __init__(self): self.x = RATE\n"
    "class Options(A):\n def __init__(self): pass\n"
    " def again(self): super().__init__(); return self.x\n"
    "options = Options(); read = lambda: options.again()",
    "a ConfigDict's base": "class A(ml_collections.ConfigDict):\n"
    " def __getitem__(self, key): return super().__getitem__(key.lower())\n"
    "options = A({'lr': RATE}); read = lambda: options['LR']",
    "a ConfigDict's class": "options = ml_collections.ConfigDict({'lr': RATE})\n"
    "read = lambda: ml_collections.ConfigDict.__getitem__(options, NAME)",
    "a subclass": "class B(CFG): pass\nread = lambda: getattr(B, NAME)",
    "a subclass in a list": "class B(CFG): pass\nall = [B]\nread = lambda: getattr(all[0], NAME)",
    "super": "class B(CFG):\n lr = 0\n @classmethod\n def f(cls): return super().lr\nread = B.f",
    "super by a computed name": "class B(CFG):\n def f(self): return getattr(super(), NAME)\n"
    "read = B().f",
    # Python has optimised the lookup by the time that the watch begins.
    "a hot constructor": "class B:\n def __init__(self, it): self.x = it.lr\n"
    "for _ in range(5000): B(CFG)\nread = lambda: B(CFG).x",
}


@pytest.mark.parametrize("source", BESIDE.values(), ids=BESIDE)
def test_an_entry_counts_if_it_is_read_through(source):
    source = f"{CLASSES['class with a method']}\n{source}{DATASET.format(read='read()')}"
    first, second = trial(source), trial(source, rate=2)
    assert first[0] != second[0] and first[1] != second[1]


NESTED = {
    "classes": "class cfg:\n class data:\n  size = SIZE\n  workers = RATE\n class opt: lr = RATE",
    "dataclasses": "@dataclasses.dataclass\nclass A:\n size: int = SIZE\n workers: int = RATE\n"
    "@dataclasses.dataclass\nclass B:\n data: A = dataclasses.field(default_factory=A)\ncfg = B()",
    "objects": "class A: pass\ncfg = A(); cfg.data = A(); cfg.data.root = cfg\n"
    "cfg.data.size, cfg.data.workers = SIZE, RATE",
    "ConfigDicts": "cfg = ml_collections.ConfigDict({'data': {'size': SIZE, 'workers': RATE}})",
}


@pytest.mark.parametrize("config", NESTED.values(), ids=NESTED)
def test_nested_configs_are_narrowed_at_each_level(config):
    assert_only_the_size_counts(config + DATASET.format(read="self.cfg.data.size"))


def test_a_config_dict_is_read_by_keys_and_with_defaults():
    read = "self.cfg['data.size'], self.cfg.get('absent', 0), 'data' in self.cfg"
    assert_only_the_size_counts(NESTED["ConfigDicts"] + DATASET.format(read=read))


OWNER = """
import threading
class Options: batch_size = RATE
class Module:
    def __init__(self):
        self.size, self.lr, self.trainer = SIZE, RATE, threading.Thread()
    def scale(self): return self.size
    def transform(self): return helper(self) + self.scale()
    def setup(self): self.train = Dataset({transform})
    def train_dataloader(self): return self.train, self.lr, Options.batch_size
def helper(module): return module.size
class Dataset:
    def __init__(self, transform): self.transform = transform
    def __call__(self): return self.transform()
module = Module(); module.setup(); dataset = module.train
"""


@pytest.mark.parametrize(
    "transform", ["self.transform", "lambda: self.transform()", "functools.partial(self.transform)"]
)
def test_a_method_counts_by_what_it_reads_of_its_owner(transform):
    assert_only_the_size_counts(OWNER.format(transform=transform))


@pytest.mark.parametrize("read", ["getattr(module, 'rl'[::-1])", "vars(module)['rl'[::-1]]"])
def test_what_a_method_reads_by_a_computed_name_counts(read):
    source = OWNER.format(transform="self.transform").replace("threading.Thread()", "None")
    source = source.replace("return module.size", f"return {read}")
    assert trial(source)[0] != trial(source, rate=2)[0]


def test_what_a_method_assigns_counts():
    source = OWNER.format(transform="self.transform")
    dataset = script(source.replace("return self.size", "self.last = 1; return 0"), SIZE=1, RATE=1)
    before = watched_fingerprint(dataset, audited=True)
    with ConfigWatch(before.configs) as watch:
        dataset()
    assert watch.reads == {"last"}


def test_it_matters_which_holder_has_which_config():
    source = """
        class Step:
            def __init__(self, size): self.cfg = types.SimpleNamespace(size=size)
            def __call__(self): return self.cfg.size
        one, two = Step(1), Step(2)
        steps = [one, two, [one, two][SIZE - 1]]
        dataset = lambda: [step() for step in steps]
    """
    assert_only_the_size_counts(source)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_config_behaves_as_ever_while_it_is_watched_and_afterwards(config):
    dataset = script(IMPORTS + config + DATASET.format(read="self.cfg.size"), SIZE=1, RATE=2)
    cfg = dataset.cfg

    def look():
        kind = cfg if isinstance(cfg, type) else cfg.__class__
        return cfg.size, cfg.lr, cfg.__class__, kind.__name__, kind.__mro__, repr(cfg), dir(cfg)

    expected, kind = look(), type(cfg)
    found = watched_fingerprint(dataset, audited=True)
    assert any(it.value is cfg for it in found.configs)
    with ConfigWatch(found.configs), ConfigWatch(found.configs):
        assert watched_fingerprint(dataset, audited=True) == found
        assert look() == expected
    assert (look(), type(cfg)) == (expected, kind)


def test_code_that_fails_only_under_the_watch_is_run_without_it():
    read = "types.new_class('Mixed', (self.cfg, abc.ABC)).size"
    dataset = script(IMPORTS + CLASSES["class"] + DATASET.format(read=read), SIZE=1, RATE=2)
    watch = ConfigWatch(watched_fingerprint(dataset, audited=True).configs)
    assert (watch.run(dataset), watch.reads) == (1, {"cfg.*"})


def test_a_class_method_gets_the_real_class_under_the_watch():
    config = "class CFG:\n @classmethod\n def is_real(cls): return cls is CFG\ncfg = CFG()"
    dataset = script(IMPORTS + config + DATASET.format(read="self.cfg.is_real()"))
    with ConfigWatch(watched_fingerprint(dataset, audited=True).configs) as watch:
        assert type(dataset.cfg) is not dataset.cfg.__class__
        assert dataset() and not watch.reads


@pytest.mark.parametrize("kind", ["class", "instance with the class's values", "ConfigDict"])
def test_a_difference_is_named_as_the_user_would_write_it(kind):
    source = IMPORTS + CONFIGS[kind] + DATASET.format(read="self.cfg.size")
    found = [watched_fingerprint(script(source, SIZE=it, RATE=it), audited=True) for it in (1, 2)]
    assert first_difference(*(it.outline for it in found)) == "dataset.cfg.size: 1 against 2"
