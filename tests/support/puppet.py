"""A trainer process that carries out commands. `harness.Trainer` sends them, and describes each.

A command is the name of a method of `Puppet` with its arguments, pickled on standard input.
Run as a script, the trainer finds no torch. `preloader.py` starts those that have it.
"""

import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import numpy as np

import potluck
import samples

DEFAULTS = {"batch_size": 8, "shuffle": True, "num_workers": 1, "share": "test"}


class Puppet:
    def make_loader(self, dataset, options):
        if "collate_fn" in options:
            options["collate_fn"] = getattr(samples, options["collate_fn"])
        self._loader = potluck.DataLoader(samples.Samples(**dataset), **DEFAULTS | options)
        self._batches, self._passes = None, []

    def drop_loader(self):
        self._loader = self._batches = None

    def read(self, count, pause):
        while count:
            if self._batches is None:
                self._batches = iter(self._loader)
                self._passes.append([])
            if (batch := next(self._batches, None)) is None:
                self._batches = None
                continue
            self._passes[-1] += samples.rows_of(batch)
            # A batch belongs to its trainer, so no other trainer may notice this.
            np.asarray(batch[2]).fill(-1)
            count -= 1
            time.sleep(pause)

    def finish(self, total, pause):
        while len(self._passes) < total or len(self._passes[-1]) < len(self._loader.dataset):
            self.read(1, pause)
        return self._passes

    def check_passes(self, report):
        with open(report, "a", buffering=1) as times:
            while not os.path.exists(f"{report}.stop"):
                for _ in range(len(self._loader)):
                    self.read(1, 0.002)
                    print(time.monotonic(), file=times)
                # Ending the pass ends its workers, unless they are persistent.
                assert next(self._batches, None) is None
                self._batches = None
                with open(f"{report}.fds", "a") as descriptors:
                    print(len(os.listdir("/proc/self/fd")), file=descriptors)
                del self._passes[:-4]
                samples.assert_exact(self._passes, len(self._loader.dataset))
        return True

    def run(self, function, arguments):
        return function(*arguments)

    def passes(self):
        return self._passes

    def new_pass(self, keeps_batches):
        return samples.one_pass(list(self._loader) if keeps_batches else self._loader)

    def widths(self, in_new_pass):
        return {batch[2].shape[1] for batch in (self._loader if in_new_pass else self._batches)}

    def column_types(self):
        return {f"{type(it).__module__}.{type(it).__name__}" for it in next(iter(self._loader))}

    def stats(self):
        return self._loader.stats()

    def state_dict(self):
        return self._loader.state_dict()

    def load_state_dict(self, state):
        self._loader.load_state_dict(state)

    def set_width(self, width):
        self._loader.dataset.width = width

    def seed_numpy(self, seed):
        np.random.seed(seed)

    def begin_pass_with_quirk(self, quirk):
        Path(self._loader.dataset.quirks, str(os.getpid())).write_text(quirk)
        next(iter(self._loader))

    def run_child(self, reads):
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        if reads:
            try:
                samples.assert_exact([samples.one_pass(self._loader)], len(self._loader.dataset))
            except Exception:
                sys.exit(traceback.format_exc())
        sys.exit()

    def leave_child(self):
        if child := os.fork():
            return child
        time.sleep(600)
        sys.exit()

    def wrap_hubs(self, script):
        from potluck._servers import hub_script

        real = hub_script.command()
        hub_script.command = lambda: [*real[:3], "-c", script, *real[3:]]


# It is global so that the loader is still alive when the interpreter shuts down, as a script's is.
PUPPET = Puppet()


def main():
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(PUPPET, name)(*arguments), None
        except Exception as error:
            traceback.print_exc()
            answer = None, f"{type(error).__name__}: {error}"
        sys.stdout.buffer.write(pickle.dumps(answer))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    sys.modules["torch"] = None
    main()
