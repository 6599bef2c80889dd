"""`potluck lend`: adds this host's cores to the feeds at an endpoint that have its dataset."""

import argparse
import logging
import os
import pkgutil
import signal
import sys
import time
from typing import Any

from potluck import _native, rendezvous
from potluck._loader import base
from potluck._loader.connection import FeedConnection, Restart
from potluck._loader.loader import DataLoader
from potluck._loader.membership import Membership
from potluck._loader.notices import explained
from potluck._loader.sources.drawn import DrawnPass
from potluck._servers import hub_script
from potluck._support.log import say
from potluck._support.messages import Listing, Mismatch
from potluck.errors import InvalidArgument, PotluckError, Unavailable

_PAUSE_SECONDS = 0.25, 0.5
_Key = tuple[str, str, bytes]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("potluck lend", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("function", metavar="MODULE:FUNCTION", help="returns the dataset, or a loader of it")
    add("--endpoint", help="by default POTLUCK_ENDPOINT, or else auto")
    add("--share", metavar="NAME", help="lend to this feed alone")
    add("--workers", type=int, default=_native.cpus(), help="by default one per CPU")
    add("--wait", type=float, default=900, metavar="SECONDS", help="for the first feed (900)")
    add("--linger", type=float, default=60, metavar="SECONDS", help="after the last feed (60)")
    options = parser.parse_args(arguments)
    if options.workers < 1:
        parser.error(f"--workers must be 1 or more, not {options.workers}")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _Lender(options).run()
    except PotluckError as error:
        print(f"potluck: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _build(reference: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(reference.strip())
    except (ValueError, ImportError, AttributeError) as error:
        raise InvalidArgument(f"{reference!r} is not a module:function here: {error}") from None
    if not callable(function):
        raise InvalidArgument(f"{reference!r} is not a function; write module:function")
    return function()


class _Lender:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._address = options.endpoint or os.environ.get("POTLUCK_ENDPOINT") or "auto"
        self._endpoint = _native.Endpoint(self._address)
        built = _build(options.function)
        self._model = built if isinstance(built, base.Loader) else DataLoader(built)
        self._supervisor = self._endpoint.keep(hub_script.command())
        self._connections: dict[_Key, FeedConnection] = {}
        self._refused: set[_Key] = set()
        self._has_lent = False
        self._trouble = f"{self._endpoint} has no feed"

    def run(self) -> None:
        say(f"waiting for a feed at {self._endpoint}")
        deadline = time.monotonic() + self._options.wait
        try:
            while True:
                self._follow_feeds()
                self._handle_events()
                if self._connections:
                    deadline = time.monotonic() + self._options.linger
                elif self._refused:
                    deadline = min(deadline, time.monotonic() + self._options.linger)
                if not self._connections and time.monotonic() >= deadline:
                    break
                rendezvous.delay(_PAUSE_SECONDS)
        finally:
            for connection in self._connections.values():
                connection.close()
        if not self._has_lent:
            raise Unavailable(f"nothing was lent: {self._trouble}")
        say("no feed is left")

    def _follow_feeds(self) -> None:
        try:
            listed = {(f.name, f.order, f.fingerprint): f for f in self._endpoint.feeds()}
        except PotluckError as error:
            if not isinstance(error, Unavailable) and not self._has_lent:
                raise
            listed, self._trouble = {}, str(error)
        for key in self._connections.keys() - listed:
            self._connections.pop(key).close()
        wanted = self._options.share and self._options.share.strip()
        for key in listed.keys() - self._connections.keys() - self._refused:
            if wanted in (None, key[0]):
                self._lend_to(key, listed[key])
        if wanted and self._refused and not self._has_lent:
            raise InvalidArgument(self._trouble)

    def _lend_to(self, key: _Key, listing: Listing) -> None:
        name, order, model = listing.name, listing.order, self._model
        # Such a feed is named by its sampler's weights too.
        is_drawn = order == DrawnPass.feed_order
        try:
            loader: DataLoader[Any] = DataLoader(
                model.dataset,
                batch_size=None if model.batch_sampler is None else 1,
                shuffle=order == "any",
                sampler=model.sampler if is_drawn else None,
                num_workers=self._options.workers,
                worker_init_fn=model.worker_init_fn,
                multiprocessing_context=model.multiprocessing_context,
                share=name,
                order="any" if is_drawn else order,
                window=listing.window_bytes,
                fingerprint=getattr(model, "fingerprint", None),
                endpoint=self._address,
            )
            self._connections[key] = Membership().lend(loader._plan(), listing)
            self._has_lent = True
        except InvalidArgument as error:
            self._refuse(key, str(error))

    def _refuse(self, key: _Key, why: str) -> None:
        self._refused.add(key)
        self._trouble = f"cannot lend to feed {key[0]!r}: {why}"
        say(self._trouble, logging.WARNING)

    def _handle_events(self) -> None:
        for key, connection in list(self._connections.items()):
            try:
                while event := connection.session.next(None, True, 0):
                    connection.handle(event)
            except Restart as restart:
                if connection.is_open:
                    continue
                # Unless the audit has sent it away, it joins again when it next lists the feeds.
                del self._connections[key]
                if isinstance(restart.change, Mismatch):
                    recipe = connection.recipe
                    self._refuse(key, explained(restart.change, recipe.codec, recipe.is_vouched))
