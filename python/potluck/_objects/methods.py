"""A method on an instance, which counts by the attributes that the method reads.

That holds only while the code does nothing with `self` but name an attribute after it. If it passes
`self` on, or a library's code may get it, the whole instance counts.
"""

import functools
import inspect
from dataclasses import dataclass
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from potluck._objects import bytecode, code, origins, variables
from potluck._objects.bytecode import Step
from potluck._objects.classes import class_of, lineage, member_of
from potluck._objects.operations import blocks, operations
from potluck._objects.trace import Tracer
from potluck._objects.traversal import Parts
from potluck._objects.variables import MISSING, Found

# Code that names one of these reaches its variables without loading them.
_FINDS_SELF = frozenset({"super", "locals", "vars", "f_locals", "eval", "exec", "__closure__"})
_LOADS = ("LOAD_FAST", "LOAD_DEREF")


@dataclass(eq=False)
class MethodCall:
    function: Any
    instance: Any


def narrowed(function: Any) -> object:
    """What to take the fingerprint of, so that a bound method counts by what it reads."""
    is_method = type(function) is MethodType and not isinstance(function.__self__, type)
    return MethodCall(function.__func__, function.__self__) if is_method else function


def bound_parts(tracer: Tracer, method: MethodType) -> Parts:
    yield ".__func__", method.__func__
    yield ".__self__", tracer.named("self", method.__self__)


def call_parts(tracer: Tracer, call: MethodCall) -> Parts:
    instance = call.instance
    tracer.trace.lookups.append((instance, "__class__"))
    if (found := _what_is_used(call.function, instance, tracer.trace.lookups)) is None:
        yield "", MethodType(call.function, instance)
        return
    yield "", call.function
    members, reads = found
    yield from ((f".{name}", member) for name, member in members.items())
    for read in reads:
        if read.value is not MISSING:
            yield from code.found_parts(tracer, read)


def _what_is_used(
    method: Any, instance: Any, lookups: list[tuple[Any, Any]]
) -> tuple[dict[str, object], list[Found]] | None:
    """The other methods that it calls and the data that they all read, or None if that is open."""
    cls = class_of(instance)
    hooks = ("__getattribute__", "__setattr__")
    is_plain = all(inspect.getattr_static(cls, it) is getattr(object, it) for it in hooks)
    if not is_plain or inspect.getattr_static(cls, "__potluck_fingerprint__", None):
        return None
    members: dict[str, object] = {}
    reads, pending = [], [method]
    while pending:
        function = pending.pop()
        is_users = type(function) is FunctionType and origins.is_users_function(function)
        if not is_users or (uses := _uses_of_self(function.__code__)) is None:
            return None
        for steps in uses:
            name = steps[0][1]
            lookups.append((instance, name))
            member = member_of(cls, name, MISSING)
            is_own = name in getattr(instance, "__dict__", ())
            if name.startswith("__") and name.endswith("__"):
                return None
            if type(member) is MemberDescriptorType:
                value = getattr(instance, name, MISSING)
            elif hasattr(type(member), "__get__"):
                if (inner := _functions_of(member)) is None:
                    return None
                pending += [] if name in members else inner
                members[name] = member
                value = vars(instance)[name] if is_own else MISSING
            else:
                value = vars(instance)[name] if is_own else member
            if value is MISSING and member is MISSING and hasattr(cls, "__getattr__"):
                return None
            reads.append(variables.narrow(Found(f"self.{name}", name, value, steps[1:]), lookups))
    return members, reads


def _functions_of(member: Any) -> list[Any] | None:
    """The functions that get the instance when this member of its class is used, if known."""
    kind = type(member)
    if kind is property:
        return [it for it in (member.fget, member.fset, member.fdel) if it]
    if kind is functools.cached_property:  # noqa: TID251
        return [member.func]
    if "potluck.CachedFunction" in lineage(kind):
        return [member.__wrapped__]
    if kind is FunctionType:
        return [member]
    # A class method may read any attribute of the class.
    return [] if kind is staticmethod else None


@functools.lru_cache(maxsize=1024)
def _uses_of_self(method: CodeType) -> tuple[tuple[Step, ...], ...] | None:
    """The steps that follow each load of `self`, or None if one is followed by anything else."""
    if not method.co_argcount or bytecode.usage(method).names & _FINDS_SELF:
        return None
    uses = []
    for block in blocks(method):
        ops = operations(block)
        for at, op in enumerate(ops):
            if op.name in _LOADS and op.argument == method.co_varnames[0]:
                after = ops[at + 1]
                if after.name not in ("LOAD_ATTR", "STORE_ATTR"):
                    return None
                # An attribute that is only assigned counts too, so that the change is seen.
                uses.append(bytecode.steps(ops, at + 1) or ((".", after.argument),))
    return tuple(dict.fromkeys(uses))
