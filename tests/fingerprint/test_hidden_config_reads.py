"""Ways to read a setting that an audited fingerprint must not take for no read at all."""

import builtins
import sys
from types import ModuleType

import pytest
from fingerprints import digest, script

LIBRARY = """
def show(value): return str(value)
def values(config): return list(dict.values(config))
def options_of(owner): return str(owner.args)
def reader(owner): return lambda: options_of(owner)
def first(owner, rest): return options_of(owner)
class Shower:
    def __init__(self, held=None): self.held = held
    def __call__(self): return str(self.held)
    def show(self, value): return str(value)
class Reader:
    def __init__(self, owner): self.owner = owner
    def __call__(self): return options_of(self.owner)
class Base:
    def describe(self): return options_of(self)
class Lowered(dict):
    def __getattr__(self, name): return self[name.lower()]
"""
PRELUDE = """
import collections, dataclasses, functools, operator, string, types
from argparse import Namespace
args = Namespace(crop=1, hidden=X)
class Holder:
    def __init__(self, args): self.args = args
    def __call__(self): return self.args.crop
class Dataset(Holder):
    def __call__(self): return {read}
"""


def case(read, definitions="", build="dataset = Dataset(args)"):
    """A script whose `dataset()` gives a result that depends on `X`."""
    return "\n".join([PRELUDE.format(read=read), definitions, build])


def with_config(read, config, definitions=""):
    return case(read, definitions, f"dataset = Dataset({config})")


def with_part(read, part, definitions=""):
    return case(read, definitions, f"dataset = Dataset(None); dataset.part = {part}")


CALLS = {
    "method named like a library's": with_config(
        "self.vformat(0, 0, None)",
        "{'hidden': X}",
        "TEMPLATE = '{hidden}'\nclass Dataset(Dataset):\n def vformat(self, a, b, c):\n"
        "  return string.Formatter().vformat(TEMPLATE, (), self.args)",
    ),
    "method named like a library's function": case(
        "library.show(self.args)", "class Dataset(Dataset):\n def show(self, value): pass"
    ),
    "method named like a builtin": case(
        "repr(self.args)", "class Dataset(Dataset):\n def repr(self, value): pass"
    ),
    "callable attribute": case(
        "self.show(self.args)",
        "class Dataset(Dataset):\n def show(self, value): pass",
        "dataset = Dataset(args); dataset.show = str",
    ),
    "inherited method": with_config(
        "self.show(self.args), not other",
        "args",
        "class Dataset(Dataset, library.Shower): pass\ndef show(value): pass\nother = show",
    ),
    "rebound name": case(
        "show(self.args), not old", "def show(value): pass\nold, show = show, str"
    ),
    "name rebound while it runs": case(
        "rebind() or show(self.args)",
        "def show(value): pass\ndef rebind(): global show; show = str",
    ),
    "chosen function": case("(str if self else show)(self.args)", "def show(value): pass"),
    "decorated function": case(
        "show(self.args)",
        "def loud(function): return lambda *values: function(*values) or str(values)\n"
        "@loud\ndef show(value): pass",
    ),
    "static method with a self": case(
        "self.show(self.args, 0)",
        "class Dataset(Dataset):\n @staticmethod\n def show(self, b): return str(self)",
    ),
    "method without a self": case(
        "self.show(self.args)", "class Dataset(Dataset):\n def show(me, value): return str(value)"
    ),
    "unbound method": case(
        "Dataset.show(self, self.args, 0)",
        "class Dataset(Dataset):\n def show(self, a, b): return str(a)",
    ),
    "keyword for a positional name": case(
        "show(0, value=self.args)", "def show(value, /, **rest): return str(rest)"
    ),
    "shadowed getattr": case("getattr(self.args, 'crop')", "getattr = lambda it, _: str(it)"),
    "metaclass": case(
        "A(self.args)",
        "class M(type):\n def __call__(cls, value): return str(value)\n"
        "class A(metaclass=M):\n def __init__(self, value): pass",
    ),
}
OWNERS = {
    "self goes to a library": case("library.options_of(self)"),
    "self is formatted": case("'{0.args}'.format(self)"),
    "self is formatted by a held template": case("TEXT.format(self)", "TEXT = '{0.args.hidden}'"),
    "attrgetter": case("GET(self)", "GET = operator.attrgetter('args.hidden')"),
    "self under another name": case("show(self)", "def show(it): return str(vars(it))"),
    "__getattribute__": case("str(self.__getattribute__('args'))"),
    "__repr__": case(
        "str(self)", "class Dataset(Dataset):\n def __repr__(self): return str(self.args)"
    ),
    "__repr__ by name": case(
        "self.__repr__()", "class Dataset(Dataset):\n def __repr__(self): return str(self.args)"
    ),
    "another object's __str__": with_part(
        "str(self.part)",
        "A()",
        "OPTIONS = collections.OrderedDict(hidden=X)\n"
        "class A:\n def __str__(self): return str(OPTIONS['hidden'])",
    ),
    "__setattr__": case(
        "self.set()",
        "class Dataset(Dataset):\n def set(self): self.n = 1; return self.n\n"
        " def __setattr__(self, name, value):\n"
        "  object.__setattr__(self, name, self.args.hidden if name == 'n' else value)",
    ),
    "locals": case("show(self.args)", "def show(value): return '%(value)s' % locals()"),
    "library base": case("self.describe()", "class Dataset(Dataset, library.Base): pass"),
    "library function as a method": case("self.show()", "Dataset.show = library.options_of"),
    "descriptor": case(
        "self.text",
        "class D:\n def __get__(self, it, cls): return str(vars(it))\nDataset.text = D()",
    ),
    "part goes to a library": with_part("library.options_of(self.part)", "Holder(args)"),
    "part is held by a library": with_part("self.part()", "library.Reader(Holder(args))"),
    "part in a library's closure": with_part("self.part()", "library.reader(Holder(args))"),
    "self beside a comprehension": case("library.first(self, [n for n in range(2)])"),
    "part in a partial": with_part(
        "self.part()", "functools.partial(library.options_of, Holder(args))"
    ),
    "part in a list": with_part("str(vars(self.part[0]))", "[Holder(args)]"),
    "part in a loop": with_part(
        "first(self.part)", "[Holder(args)]", "def first(parts):\n for it in parts: return vars(it)"
    ),
    "part under two names": case(
        "self.a(), str(vars(self.b))",
        "",
        "dataset = Dataset(0); dataset.a = dataset.b = Holder(args)",
    ),
    "part as a default": case("show()", "def show(it=Holder(args)): return str(vars(it))"),
    "bound to a function": with_part(
        "self.part()", "types.MethodType(lambda it: str(vars(it)), Holder(args))"
    ),
    "class attribute": case("str(vars(Settings)['args'])", "class Settings: args = args"),
    "new holder": case("str(vars(Holder(self.args)))"),
    "new holder's method": case(
        "A(self.args)()", "class A(Holder):\n def __call__(me): return str(vars(me))"
    ),
    "stored in a library's object": case(
        "show(self.args)", "def show(value):\n it = library.Shower(); it.held = value; return it()"
    ),
    "stored through a property": case(
        "A(self.args).text",
        "class A(Holder):\n @property\n def args(self): pass\n"
        " @args.setter\n def args(self, value): self.text = str(value)",
    ),
}
CONSTRUCTORS = {
    "class under another name": case(
        "Make().n",
        "class A:\n def __init__(self): self.n = OPTIONS['hidden']\n"
        "Make, OPTIONS = A, collections.OrderedDict(hidden=X)",
    ),
    "class of an object": with_part(
        "type(self.part)().n",
        "A.__new__(A)",
        "class A:\n def __init__(self): self.n = OPTIONS['hidden']\n"
        "OPTIONS = collections.OrderedDict(hidden=X)",
    ),
    "dataclasses.replace": with_part(
        "dataclasses.replace(self.part).n",
        "A.__new__(A)",
        "@dataclasses.dataclass\nclass A:\n def __post_init__(self): self.n = OPTIONS['hidden']\n"
        "OPTIONS = collections.OrderedDict(hidden=X)",
    ),
    "class method": with_part(
        "self.part.make().n",
        "A.__new__(A)",
        "class A:\n def __init__(self): self.n = OPTIONS['hidden']\n"
        " @classmethod\n def make(kind): return kind()\n"
        "OPTIONS = collections.OrderedDict(hidden=X)",
    ),
    "constructor run again": case(
        "self.__init__() or self.n",
        "class Dataset(Dataset):\n def __init__(self): self.n = self.args.hidden",
        "dataset = Dataset.__new__(Dataset); dataset.args = args",
    ),
    "constructor under another name": case(
        "self.reset() or self.n",
        "class Dataset(Dataset):\n def __init__(self): self.n = self.args.hidden\n"
        " reset = __init__",
        "dataset = Dataset.__new__(Dataset); dataset.args = args",
    ),
}
CONFIGS = {
    "truth": with_config("1 if self.args else 0", "{'hidden': 1} if X > 1 else {}"),
    "key that is not a word": with_config("self.args['crop-size']", "{'crop-size': X}"),
    "key named like a method": with_config("list(self.args.values())", "{'values': 0, 'a': X}"),
    "method by getattr": with_config("list(getattr(self.args, 'values')())", "{'a': X}"),
    "chosen key": with_config(
        "(KEY if self else 'crop') in self.args", "{f'k{X}': 0}", "KEY = 'k1'"
    ),
    "default factory": with_config("self.args['a']", "collections.defaultdict(lambda: X)"),
    "attribute beside a key": with_config(
        "self.args.a", "it", "class A(dict): pass\nit = A(a=0); it.a = X"
    ),
    "slot beside the keys": with_config(
        "self.args.a", "it", "class A(dict): __slots__ = ('a',)\nit = A(); it.a = X"
    ),
    "__getattr__": with_config(
        "self.args.HIDDEN",
        "A(hidden=X)",
        "class A(dict):\n def __getattr__(self, name): return self[name.lower()]",
    ),
    "__getattr__ that renames": with_config(
        "self.args.HIDDEN",
        "A(hidden=X)",
        "class A(dict):\n def __getattr__(self, name): name = name.lower(); return self[name]",
    ),
    "another object's __getattr__": case(
        "getattr(A(), NAME)",
        "NAME, options = 'hidden', {'hidden': X}\n"
        "class A:\n def __getattr__(self, name): return options[name]",
    ),
    "a library's __getattr__": with_config("self.args.HIDDEN", "library.Lowered(hidden=X)"),
    "__getitem__": with_config(
        "self.args['HIDDEN']",
        "A(hidden=X)",
        "class A(dict):\n def __getitem__(self, key): return super().__getitem__(key.lower())",
    ),
    "get": with_config(
        "self.args.get('HIDDEN')",
        "A(hidden=X)",
        "class A(dict):\n def get(self, key): return self[key.lower()]",
    ),
    "super": with_config(
        "self.args.total()",
        "A(hidden=X)",
        "class A(dict):\n def total(self): return sum(super().values())",
    ),
    "nested by getattr": with_config("str(getattr(self.args, 'a'))", "Namespace(a=args)"),
    "nested by get": with_config("str(self.args.get('a', 0))", "{'a': args}"),
    "nested in a format": with_config("'{0.a}'.format(self.args)", "Namespace(a=args)"),
    "under a number": case("str(TABLE[0])", "TABLE = {0: args}", "dataset = Dataset(0)"),
    "dict's own method": with_config("list(dict.values(self.args))", "{'hidden': X}"),
    "a library reads its memory": with_config("library.values(self.args)", "{'hidden': X}"),
    "a library reads a nested one's memory": with_config(
        "library.values(self.args['cfg']), library.values(self.args.get('opts'))",
        "{'cfg': {'a': 0}, 'opts': {'hidden': X}}",
    ),
    "a library reads its memory through local variables": with_config(
        "read(self)",
        "{'hidden': X}",
        "def read(it):\n one = it.args\n two = one\n return library.values(two)",
    ),
    "exact class": with_config(
        "type(self.args) is dict and len(str(self.args)) + hash(str(self.args))", "{'hidden': X}"
    ),
    "absent key": with_config(
        "self.args.get('ka'[::-1])", "{'crop': 1} | ({'ak': 1} if X > 1 else {})"
    ),
    "comparison": with_config("self.args == {'HIDDEN'.lower(): 1}", "{'hidden': X}"),
    "namespaces that are compared": with_config(
        "OTHER == self.args", "types.SimpleNamespace(a=X)", "OTHER = types.SimpleNamespace(a=1)"
    ),
    "keywords": with_config("show(**self.args)", "{'a': X}", "def show(**given): return given"),
    "union": with_config("{} | self.args", "{'a': X}"),
    "template": with_config("'%(HIDDEN)s'.lower() % self.args", "{'hidden': X}"),
    "cached for an argument": case(
        "get('a')", "box = [X]\n@functools.cache\ndef get(name): return box.pop()\nget('a')"
    ),
}
COMPILED_READERS = {
    read: with_config(read, "{'crop': '1', 'hidden': str(X)}", definitions)
    for read, definitions in {
        "pyarrow.scalar(self.args).as_py()": "import pyarrow",
        "scalar(self.args).as_py()": "from pyarrow import scalar",
        "pandas.Series([self.args]).to_json()": "import pandas",
        "sorted(safetensors.numpy.save({}, self.args))": "import safetensors.numpy",
        "collections.OrderedDict([('crop', '1'), ('HIDDEN'.lower(), '1')]) == self.args": "",
        "getattr(Object(self.args), 'HIDDEN'.lower())": (
            "def Object(config):\n it = Holder(0); it.__dict__ = config; return it"
        ),
    }.items()
}
HIDDEN = CALLS | OWNERS | CONSTRUCTORS | CONFIGS | COMPILED_READERS


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("some_library")
    module.__file__ = "/site-packages/some_library.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(LIBRARY, vars(module))
    return module


@pytest.mark.parametrize("source", HIDDEN.values(), ids=HIDDEN)
def test_datasets_whose_samples_differ_have_different_fingerprints(source, library):
    datasets = [script(source, X=x, library=library) for x in (1, 1, 2)]
    first, again, other = (digest(it, audited=True, read=lambda it: str(it())) for it in datasets)
    assert datasets[0]() != datasets[2]()
    assert first == again != other


UNREAD = {
    "part that is called": with_part("self.part() if self.part else 0", "Holder(args)"),
    "part that is indexed": with_part(
        "self.part[len(self.part) - 1]",
        "A(args)",
        "class A(Holder):\n def __len__(self): return 1\n"
        " def __getitem__(self, index): return super(A, self).__call__()",
    ),
    "parts in a loop": with_part(
        "first(self.part)", "[Holder(args)]", "def first(parts):\n for it in parts: return it()"
    ),
    "bound method": with_part("self.part()", "Holder(args).__call__"),
    "method named get": case(
        "self.get(len(''))", "class Dataset(Dataset):\n def get(self, index): return self.args.crop"
    ),
    "counter": case(
        "self.count()",
        "class Dataset(Dataset):\n n = 0\n def count(self): self.n += 1; return self.args.crop",
    ),
    "__repr__ that nothing calls": case(
        "self.args.crop", "class Dataset(Dataset):\n def __repr__(self): return str(self.args)"
    ),
    "dict beside an unknown library": with_config(
        "library.show(self.args['data']['crop'])", "{'data': {'crop': 1, 'hidden': X}}"
    ),
    "dict in a local variable beside an unknown library": with_config(
        "crop_of(self)",
        "{'crop': 1, 'hidden': X}",
        "def crop_of(it):\n config = it.args\n"
        " return config is not None and 'crop' in config and library.show(config['crop'])",
    ),
    "plain __getattr__": with_config(
        "self.args.crop",
        "A(crop=1, hidden=X)",
        "class A(dict):\n def __getattr__(self, name): return self[name]\n"
        " def __setattr__(self, name, value): self[name] = value",
    ),
    "nested dataclasses with a method that nothing calls": with_config(
        "self.args.data.crop",
        "B(A(1, X))",
        "@dataclasses.dataclass(frozen=True)\nclass A: crop: int; hidden: int\n"
        "@dataclasses.dataclass\nclass B:\n data: A\n"
        " def save(self): return dataclasses.asdict(self)",
    ),
}


@pytest.mark.parametrize("source", UNREAD.values(), ids=UNREAD)
def test_an_entry_that_stays_unread_does_not_count(source, library):
    first, second = (
        digest(script(source, X=x, library=library), audited=True, read=lambda it: it())
        for x in (1, 2)
    )
    assert first == second


@pytest.mark.parametrize(
    "read", ["os.environ['V' + str(1)]", "sorted(os.environ.items())", "os.getenv('1V'[::-1])"]
)
def test_a_variable_whose_name_is_computed_counts(monkeypatch, read):
    dataset = script(f"import os\ndataset = lambda: {read}")
    digests = set()
    for value in "12":
        monkeypatch.setenv("V1", value)
        digests.add(digest(dataset, audited=True))
    assert len(digests) == 2


def test_a_function_that_is_put_among_the_builtins_counts(monkeypatch):
    dataset = script("dataset = lambda: crop()")
    digests = set()
    for size in (1, 2):
        monkeypatch.setattr(builtins, "crop", script(f"dataset = lambda: {size}"), raising=False)
        digests.add(digest(dataset, audited=True))
    assert len(digests) == 2
