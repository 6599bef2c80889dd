"""The command line of a benchmark that has several parts."""

import argparse


def chosen(description, *parts):
    """The functions that the command line names, or all of them."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(by_name)}")
    names = parser.parse_args().parts or list(by_name)
    if unknown := set(names) - set(by_name):
        parser.error(f"there is no part {unknown.pop()!r}")
    return [by_name[name] for name in names]
