"""Getting files onto the disk, and giving them the permissions of those that they replace."""

import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path


def flush(path: Path) -> None:
    """Return once a file's contents, or the names in a folder, would survive a power cut."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync stops at the drive's cache
            import fcntl

            with suppress(OSError):  # network disks lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and ACL of `old`, as far as this user may."""
    if sys.platform == "win32":
        return
    before, written = old.stat(), new.stat()
    with suppress(OSError):
        os.chown(new, -1, before.st_gid)
        os.chown(new, before.st_uid, -1)
    if sys.platform == "linux":
        with suppress(OSError):  # one inherited from the folder may admit more than `old` did
            os.removexattr(new, "system.posix_acl_access")
    shutil.copystat(old, new)
    os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))
    mode = stat.S_IMODE(before.st_mode)
    if new.stat().st_gid != before.st_gid:  # another group gets only what everyone had
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    new.chmod(mode | stat.S_IRWXU if new.is_dir() else mode)


def copy_access_within(old: Path, new: Path, strictest: Path | None = None) -> None:
    """`copy_access` for each entry of the folder `new`, from the one of its name in `old`.

    A file with no such entry gets the access of the most private of the others.
    """
    namesakes = {entry: old / entry.name for entry in new.iterdir()}
    files = filter(Path.is_file, namesakes.values())
    strictest = min(files, key=lambda f: (f.stat().st_mode & 0o077).bit_count(), default=strictest)
    for entry, namesake in namesakes.items():
        if entry.is_dir():
            copy_access_within(namesake, entry, strictest)
            like = namesake if namesake.is_dir() else strictest and strictest.parent
        else:
            like = namesake if namesake.is_file() else strictest
        if like:
            copy_access(like, entry)
