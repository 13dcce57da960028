"""The systemd unit, against systemd's verifier and what CUDA, Ray and MPS need of a sandbox."""

import re
import subprocess
import sys
from pathlib import Path

from support.programs import program

TEXT = (Path(__file__).parents[2] / "deploy" / "gemmtune.service").read_text()
SETTINGS = re.findall(r"^(\w+)=(.*)$", TEXT, re.MULTILINE)

# As systemd.exec(5) of systemd 252 lists them, under NoNewPrivileges=.
IMPLY_NO_NEW_PRIVILEGES = {
    "DynamicUser",
    "LockPersonality",
    "MemoryDenyWriteExecute",
    "PrivateDevices",
    "ProtectClock",
    "ProtectHostname",
    "ProtectKernelLogs",
    "ProtectKernelModules",
    "ProtectKernelTunables",
    "RestrictAddressFamilies",
    "RestrictNamespaces",
    "RestrictRealtime",
    "RestrictSUIDSGID",
    "SystemCallArchitectures",
    "SystemCallFilter",
    "SystemCallLog",
}
LIMIT_ROOT = {"NoNewPrivileges", "CapabilityBoundingSet", "PrivateUsers", "SecureBits"}


def words(name):
    return [word for key, value in SETTINGS if key == name for word in value.split()]


def test_systemd_has_no_complaint(tmp_path):
    def complaints(text):
        (path := tmp_path / "gemmtune.service").write_text(text)
        command = [program("systemd-analyze"), "verify", path]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
        # It reads the machine's own units too, and exits 0 on a key that it ignores.
        return ran.returncode, [line for line in ran.stderr.splitlines() if "gemmtune" in line]

    installed = TEXT.replace(words("ExecStart")[0], sys.executable)
    assert complaints(installed) == (0, [])
    assert complaints(installed.replace("\nReadWritePaths=", "\nReadWritePath="))[1]


def test_a_setuid_nvidia_modprobe_can_do_its_work():
    assert not dict(SETTINGS).keys() & (IMPLY_NO_NEW_PRIVILEGES | LIMIT_ROOT | {"DevicePolicy"})


def test_the_sockets_of_ray_and_mps_can_be_reached():
    hiding = {"PrivateTmp", "PrivateIPC", "PrivateNetwork", "TemporaryFileSystem", "RootDirectory"}
    assert not dict(SETTINGS).keys() & hiding
    assert "/tmp" in words("ReadWritePaths")
    assert not any(word.startswith("TMPDIR=") for word in words("Environment"))  # Ray follows it


def test_no_cache_of_native_code_is_in_the_shared_tmp():
    environment = dict(word.split("=") for word in words("Environment"))
    (name,) = words("CacheDirectory")
    for variable in ("HOME", "GEMMTUNE_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
        assert Path(environment[variable]).is_relative_to(f"/var/cache/{name}")
