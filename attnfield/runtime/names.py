"""Short labels for files and models."""

from collections.abc import Iterable
from pathlib import PurePath


def distinct_names(paths: Iterable[str | PurePath], *, stems: bool = False) -> dict[str, str]:
    """Each distinct path by its base name, or by as much of its end as tells it from the others.

    Args:
        paths: Files, folders or Hub names.
        stems: Leave out a suffix that is not needed.
    """
    distinct = {PurePath(path): str(path) for path in paths}

    def endings(path: PurePath) -> list[str]:
        ends = [PurePath(*path.parts[-n:]).as_posix() for n in range(1, len(path.parts) + 1)]
        return [path.stem] * stems + ends

    def label(path: PurePath) -> str:
        taken = {*endings(other) for other in distinct if other != path}
        return next((end for end in endings(path) if end not in taken), path.as_posix())

    return {label(path): given for path, given in distinct.items()}
