"""Recognises a `worker_init_fn` that does nothing but seed generators.

Potluck seeds every generator again for each sample, so such a function cannot change one.
"""

import builtins
import functools
import inspect
import itertools
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from potluck._fingerprint import bytecode, configs, origins, variables
from potluck._fingerprint.operations import VARIABLE_LOADS, Operation, blocks, operations
from potluck._fingerprint.parts import is_generator, loaded
from potluck._fingerprint.variables import MISSING, Found

# These functions, by module, set a seed or help to compute one.
_HARMLESS = {
    "builtins": "abs hash int max min pow print",
    "cv2": "setRNGSeed",
    "lightning.fabric.utilities.seed": "pl_worker_init_function",
    "lightning_fabric.utilities.seed": "pl_worker_init_function",
    "numpy": "iinfo int32 int64 uint32 uint64",
    "numpy.random": "SeedSequence get_state randint seed",
    "os": "getenv getpid",
    "potluck": "get_worker_info",
    "random": "getrandbits randint seed",
    "time": "time time_ns",
    "torch": "initial_seed manual_seed seed",
    "torch.cuda": "manual_seed manual_seed_all",
    "torch.distributed": "get_rank get_world_size is_available is_initialized",
    "torch.utils.data": "get_worker_info",
    "transformers.trainer_utils": "seed_worker",
}
# These are attributes of what those functions return.
_HARMLESS_ATTRIBUTES = {"generate_state", "id", "item", "max", "num_workers", "seed"}
_SEEDING_METHODS = ("seed", "manual_seed")
_MAX_DEPTH = 8


def only_seeds(function: object) -> bool:
    """Whether calling `function` can change nothing but the state of random generators."""
    try:
        return _is_harmless(function, _MAX_DEPTH)
    except Exception:
        # It uses a name or a module that does not exist yet, so nothing can be said of it.
        return False


def _is_harmless(function: Any, depth: int, /, *given: object, **named: object) -> bool:
    """`given` and `named` are the arguments that are bound to the function already."""
    if function is None or depth == 0:
        return False
    is_listed = any(
        function is loaded(it, name) for it in _HARMLESS for name in _HARMLESS[it].split()
    )
    if is_listed and not _is_users(function):
        return all(map(_is_number, (*given, *named.values())))
    if type(function) is functools.partial:
        named = function.keywords | named
        return _is_harmless(function.func, depth - 1, *function.args, *given, **named)
    if is_generator(type(owner := getattr(function, "__self__", None))):
        return function.__name__ in _SEEDING_METHODS and _is_reseeded(owner)
    if inspect.ismethod(function):
        return _is_harmless(function.__func__, depth - 1, function.__self__, *given, **named)
    if type(function) is not FunctionType:
        call = inspect.getattr_static(type(function), "__call__", None)
        is_callable = type(call) is FunctionType
        return is_callable and _is_harmless(call, depth - 1, function, *given, **named)
    if origins.is_library_namespace(function.__globals__):
        return False
    bound = inspect.signature(function, follow_wrapped=False).bind_partial(*given, **named)
    bound.apply_defaults()
    objects = {name: value for name, value in bound.arguments.items() if not _is_number(value)}
    return _has_harmless_code(function, depth, objects)


def _is_users(value: Any) -> bool:
    """Whether it is a function of the user's, or an object whose `__call__` is one."""
    if type(value) is not FunctionType:
        value = inspect.getattr_static(type(value), "__call__", None)
    return type(value) is FunctionType and origins.is_users_function(value)


def _is_reseeded(generator: object) -> bool:
    """Whether a sample's seed undoes all that the generator's seeding method does.

    A subclass may do more than seed, and the search for generators does not enter a library.
    """
    for module in list(sys.modules.values()):
        is_module = issubclass(type(module), ModuleType)
        # Any other way to the namespace would make a lazy module import itself.
        namespace = object.__getattribute__(module, "__dict__") if is_module else {}
        is_held = any(value is generator for value in list(namespace.values()))
        if is_held and origins.is_library_namespace(namespace):
            return False
    return not origins.is_users_class(type(generator))


def _is_safe_to_hold(value: object, depth: int) -> bool:
    """Whether a local variable may hold it, after which any harmless attribute may be called."""
    if _is_number(value):
        return True
    has_more = _is_users(value) and (type(value) is not FunctionType or bool(vars(value)))
    return not has_more and _is_harmless(value, depth)


def _has_harmless_code(function: FunctionType, depth: int, known: dict[str, object]) -> bool:
    """Whether all that the code takes from outside is a number or a harmless function.

    `known` holds the local variables that come from outside. The others can then hold only numbers
    and what harmless functions return.
    """
    code = function.__code__
    if len(list(blocks(code))) > 1:
        return False
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    outer = vars(builtins) | function.__globals__ | dict(zip(code.co_freevars, cells, strict=True))
    ops, at = operations(code), 0
    if _reuses_imported_name(ops):
        return False
    while at < len(ops):
        op = ops[at]
        at += 1
        if op.name == "IMPORT_NAME" and ops[at - 3].argument == 0:
            name = op.argument if ops[at - 2].argument else op.argument.partition(".")[0]
            module = sys.modules[name]
            while ops[at].name == "IMPORT_FROM" and ops[at + 1].name == "STORE_FAST":
                known[ops[at + 1].argument] = vars(module)[ops[at].argument]
                at += 2
            if ops[at].name == "STORE_FAST":
                known[ops[at].argument] = module
        elif op.name in VARIABLE_LOADS and (op.name != "LOAD_FAST" or op.argument in known):
            steps = bytecode.steps(ops, at)
            at += sum(1 if kind == "." else 2 for kind, _ in steps)
            value = _follow((known if op.name == "LOAD_FAST" else outer)[op.argument], steps)
            if not _is_safe_to_hold(value, depth - 1):
                return False
        elif _has_effect(op):
            return False
    return True


def _reuses_imported_name(ops: tuple[Operation, ...]) -> bool:
    """The code is read from top to bottom, so an import must be the first use of its name."""
    used = set()
    for before, op in itertools.pairwise(ops):
        if op.name in ("LOAD_FAST", "STORE_FAST"):
            if before.name.startswith("IMPORT_") and op.argument in used:
                return True
            used.add(op.argument)
    return False


def _has_effect(op: Operation) -> bool:
    if op.name == "LOAD_ATTR":
        return op.argument not in _HARMLESS_ATTRIBUTES
    is_store = op.name.startswith(("STORE_", "DELETE_")) and op.name != "STORE_FAST"
    return is_store or op.name.startswith(("IMPORT_", "RAISE_"))


def _follow(value: Any, steps: tuple[bytecode.Step, ...]) -> object:
    while steps:
        if issubclass(type(value), ModuleType) and steps[0][0] == ".":
            value, steps = vars(value).get(steps[0][1], MISSING), steps[1:]
        elif is_generator(type(value)) and steps[0][1] in _SEEDING_METHODS:
            value, steps = getattr(value, steps[0][1]), steps[1:]
        elif (found := variables.narrow(Found("", "", value, steps[:1]), [])).rest:
            is_entry = configs.is_config(value) and steps[0][1] in configs.entries(value)
            if not is_entry:
                return MISSING
            value, steps = configs.entries(value)[steps[0][1]], steps[1:]
        else:
            value, steps = found.value, steps[1:]
    return value


def _is_number(value: object) -> bool:
    return value is None or type(value) in (int, float, bool, str) or isinstance(value, np.number)
