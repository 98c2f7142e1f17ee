"""Lets one live run have a folder, and proves that all its nodes see that folder."""

import errno
import fcntl
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from ..errors import UserError

LOCK_NAME = ".run-lock"


def lock_folder(folder: Path) -> str:
    """Hold the lock until this process ends, in whatever way. Return a new mark."""
    descriptor = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + 5  # the ranks of a killed run take a moment to end
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                holder = os.read(descriptor, 200).decode(errors="replace")
                raise UserError(
                    f"--out {folder} is in use by another run "
                    f"({holder.partition(chr(10))[0]}). End it, or name another folder."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            print(f"warning: {folder} has no file locks to keep a second run out")
            break
    mark = secrets.token_hex(8)
    text = f"process {os.getpid()} on {os.uname().nodename}\n{mark}\n".encode()
    try:
        os.ftruncate(descriptor, os.write(descriptor, text))
        os.fsync(descriptor)
    except OSError as error:
        raise UserError(f"could not write to {folder}: {error.strerror}") from error
    return mark


def refuse_unless_shared(folder: Path, mark: str) -> None:
    deadline = time.monotonic() + 10  # a network file system shows new files late
    while time.monotonic() < deadline:
        with suppress(OSError):
            os.listdir(folder)  # which makes NFS ask the server again
            if mark.encode() in (folder / LOCK_NAME).read_bytes():
                return
        time.sleep(0.1)
    raise UserError(
        f"--out {folder} is not shared: rank {os.environ['RANK']} on "
        f"{os.uname().nodename} does not see what rank 0 wrote there. Name a folder "
        "on a file system that every node mounts at the same path."
    )
