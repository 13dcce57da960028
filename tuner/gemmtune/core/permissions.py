"""Deciding whether other users can change what a path holds, and making folders that they cannot.

Other users are all but this process's user and root. A group counts as other users, unless it is
this user's private one, to which Debian, Ubuntu and Fedora let a umask of 002 give every new file.
"""

import grp
import os
import pwd
import stat
from pathlib import Path

MAX_LINKS = 40  # as in Linux

_ACCESS_LIST = "system.posix_acl_access"


def why_unsafe(path: Path) -> str | None:
    """How another user could change or replace `path`, or `None` if none can.

    Every folder and link on the way counts. A sticky folder such as /tmp may lie on the way, since
    nobody else can replace an entry of ours in it. What does not exist is not judged.
    """
    here, ahead, links = Path("/"), [*reversed(path.absolute().parts)], 0
    while ahead:
        part = ahead.pop()
        entry = here.parent if part == ".." else here / part
        try:
            status = entry.lstat()
            target = entry.readlink() if stat.S_ISLNK(status.st_mode) else None
        except (FileNotFoundError, NotADirectoryError):
            if ".." not in ahead:
                return None
            return f"{entry} does not exist"
        except OSError as error:
            return f"{entry} cannot be examined ({error.strerror})"
        if status.st_uid not in (0, os.geteuid()):
            return f"{entry} belongs to user {status.st_uid}"
        if target is not None:
            if (links := links + 1) > MAX_LINKS:
                return f"{entry} is a loop of links"
            ahead += reversed(target.parts)
        elif _is_shared(entry, status) and not (ahead and status.st_mode & stat.S_ISVTX):
            return f"other users can write {entry} (mode {stat.S_IMODE(status.st_mode):o})"
        else:
            here = entry
    return None


def _is_shared(entry: Path, status: os.stat_result) -> bool:
    """Whether the mode lets another user write. An access control list shows as the group's bit."""
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    try:
        return not _is_private_group(status.st_gid) or _ACCESS_LIST in os.listxattr(entry)
    except (KeyError, OSError):
        return True


def _is_private_group(gid: int) -> bool:
    """Whether a group is this user's primary one, has the user's name, and lists no one else.

    Root's never is: container platforms put their users in it.
    """
    user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    is_own = gid == user.pw_gid != 0 and group.gr_name == user.pw_name
    return is_own and set(group.gr_mem) <= {user.pw_name}


def make_folders(path: Path, mode: int) -> None:
    """Create `path` and its missing parents, each with at most `mode`.

    `Path.mkdir` would leave the modes of the parents to the umask.
    """
    if not path.is_dir():
        make_folders(path.parent, mode)
        path.mkdir(mode, exist_ok=True)
