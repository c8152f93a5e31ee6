"""Which files belong to a model. Its copy may be published, so it takes in nothing hidden or from elsewhere."""

import errno
import os
import stat
from pathlib import Path

from cann_ops_tilelang.checkpoint.configs import CONFIG


class Files:
    """The contents of a folder, by their relative names."""

    def __init__(self, folder: Path, is_download: bool) -> None:
        self.own: list[str] = []
        self.hidden: list[str] = []
        self.outside: list[str] = []
        """Links that lead out of the folder."""
        self._folder, self._root, self._is_download = folder, folder.resolve(), is_download
        self._store = _followed_once(folder / CONFIG).parent
        self._walk(folder, is_linked=False)

    def _walk(self, folder: Path, is_linked: bool) -> None:
        for path in sorted(folder.iterdir()):
            name, real = str(path.relative_to(self._folder)), Path(os.path.realpath(path))
            is_inside = real.is_relative_to(self._root)
            if _is_hidden(Path(name)) or (is_inside and _is_hidden(real.relative_to(self._root))):
                self.hidden.append(name)
            elif not is_inside and not self._is_stored_with_the_config(path, name):
                self.outside.append(name)
            elif stat.S_ISREG(mode := _mode(path)):
                self.own.append(name)
            elif not stat.S_ISDIR(mode):
                raise ValueError(f"{path} is a pipe, a socket or a device, which cannot be copied; remove it")
            elif is_linked and path.is_symlink():  # without this, a loop needs no end and a few links many paths
                raise ValueError(f"{path} is a loop of links, or a link to a folder within another; remove it")
            else:
                self._walk(path, is_linked or path.is_symlink())

    def _is_stored_with_the_config(self, path: Path, name: str) -> bool:
        """In the hub's cache, and after `cp -rs`, every file of a model is a link that leaves its folder."""
        target = _followed_once(path)
        is_blob = self._store.name == "blobs" and target.parent == self._store
        is_mirrored = self._store != self._root and target == self._store / name and not target.is_symlink()
        return not path.is_dir() and (self._is_download or is_blob or is_mirrored)


def _is_hidden(relative: Path) -> bool:
    return any(part.startswith(".") or part == "lost+found" for part in relative.parts)


def _followed_once(path: Path) -> Path:
    target = path.parent / path.readlink() if path.is_symlink() else path
    return Path(os.path.realpath(target.parent), target.name)


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ValueError(f"{path} is a loop of links; remove it") from None
        raise
