"""What `potluck doctor` says about the native code."""

import importlib.util


def findings() -> list[str]:
    if importlib.util.find_spec("PIL") is None:
        return []
    from PIL import __version__

    from potluck._images import checks

    by_objection: dict[str | None, list[str]] = {None: []}
    for kernel in checks.KERNELS:
        by_objection.setdefault(checks.objection(kernel), []).append(kernel)
    native = ", ".join(by_objection.pop(None))
    lines = [f"Native: {native}. Each gives the bits of Pillow {__version__}."] if native else []
    return lines + [
        f"Left to Pillow: {', '.join(kernels)} ({why})." for why, kernels in by_objection.items()
    ]
