"""The header of a record, which says which pipeline it belongs to.

It holds both identities of the dataset. The exact fingerprint is compared only if the same release
and the same Python took it. Otherwise only the stable identity of `identity.py` is.
"""

import functools
import sys
from pathlib import Path
from typing import Any

from potluck import _fingerprint, _native
from potluck._loader.identity import identify
from potluck._loader.plan import Plan
from potluck._record.format import Note
from potluck._samples.compare import sample_digest
from potluck._support.log import warn
from potluck.errors import InvalidArgument


@functools.cache
def _method() -> str:
    """Equal in two processes if they take the same fingerprint of the same object."""
    package = Path(_fingerprint.__file__).parents[1]
    patterns = "_fingerprint/*.py", "_objects/*.py", "_samples/compare.py"
    sources = sorted(path for pattern in patterns for path in package.glob(pattern))
    digest = _native.digest_bytes(b"".join(source.read_bytes() for source in sources))
    return f"{_native.__version__} {sys.implementation.cache_tag} {digest.hex()}"


def describe(plan: Plan) -> Note:
    """The header of a record."""
    identity = identify(plan.dataset, plan.vouched)
    settings = {
        "the dataset's length": identity["length"],
        "batch_size": plan.keys.batch_size if plan.keys.is_batched else None,
        "the use of __getitems__": plan.recipe(is_shared=False).fetches_batches,
        "fingerprint=": plan.vouched,
    }
    parts: Note = {}
    if not plan.vouched:
        settings |= {"the dataset's class": identity["class"]}
        parts = {"the dataset's contents": identity["contents"]}
        for name in ("dataset", "collate_fn"):
            outline = _fingerprint.fingerprint(getattr(plan, name), name).outline
            # A record is kept for long, and passed on, so it holds no value of the user's.
            parts |= {
                path: _native.digest_bytes(t.encode())[:4].hex() for path, t in outline.items()
            }
    return {"settings": settings, "method": _method(), "parts": parts}


def check(header: Note, plan: Plan) -> bool:
    """Refuse the record of another pipeline. Returns whether digests can be compared."""
    own, is_comparable = describe(plan), header.get("method") == _method()
    if not all(isinstance(header.get(field), dict) for field in ("settings", "parts")):
        raise InvalidArgument(f"replay={str(plan.replay)!r} has a damaged header")
    for name, value in own["settings"].items():
        if (stored := header["settings"].get(name)) != value:
            raise refusal(plan, f"{name} was {stored!r:.80}, and is now {value!r}")
    stored_parts = header["parts"]
    names = own["parts"] if is_comparable else own["parts"].keys() & {"the dataset's contents"}
    # An outline names the parts of an object before the object, so the first is the most exact.
    differing = [name for name in names if stored_parts.get(name) not in (None, own["parts"][name])]
    if differing:
        exact = next((name for name in differing if " " not in name[:4]), differing[0])
        raise refusal(plan, f"{exact} differs")
    if not is_comparable and not plan.vouched:
        warn(
            f"replay={str(plan.replay)!r} was recorded by another version of Potluck or Python, "
            "so a change to the dataset's code would go unnoticed"
        )
    return is_comparable and not plan.vouched


def refusal(plan: Plan, why: str) -> InvalidArgument:
    return InvalidArgument(f"replay={str(plan.replay)!r} is the record of another pipeline: {why}")


def digest(batch: Any) -> str:
    return sample_digest(batch).hex()
