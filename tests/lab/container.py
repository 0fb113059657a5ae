"""Running a command on the files of the guard's image, without a cluster.

As in a pod, those files are read-only, the config is mounted, and the user is unprivileged. The network is that of
the caller, and the command keeps the caller's process id, so signals reach it.
"""

import json
import tarfile
from functools import cache

from netpolicy.render.layout import FOLDER, USER
from tests.lab import images
from tests.lab.cache import cached, run
from tests.lab.sealed import is_sealed

_ENTER = f"""root=$1 config=$2; shift 2
mount --bind -o ro "$root" "$root"
mount --bind "$config" "$root{FOLDER}"
mount -t proc none "$root/proc"
mount -t tmpfs -o mode=755 none "$root/dev"
cp -RP --preserve=mode /dev/null /dev/urandom /dev/fd /dev/stdin "$root/dev"
mkdir -m 1777 "$root/dev/shm"
echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start
exec env -i HOME=/ PATH=/usr/sbin:/usr/bin unshare --root="$root" --wd={FOLDER} "$@"
"""
_AS_USER = ("setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--bounding-set=-all")
_AS_FIREWALL = ("setpriv", "--bounding-set=-all,+net_admin")


@cache
def install():
    """The folder into which the image's layers are unpacked."""
    archive = images.guard()

    def unpack(folder):
        with tarfile.open(archive) as layers:
            [manifest] = json.load(layers.extractfile("manifest.json"))
            for layer in manifest["Layers"]:
                layers.extract(layer, folder)
                run("tar", "--extract", "--file", folder / layer, "--directory", folder)
                (folder / layer).unlink()
        (folder / FOLDER.lstrip("/")).mkdir(parents=True)

    return cached("image-files", [str(archive)], unpack, "unpacking the guard's image")


def in_image(command, config, net_admin=False):
    """The command line that runs `command` there, in the mounted folder `config`."""
    assert is_sealed(), "run this through python -m tests.lab"
    user = _AS_FIREWALL if net_admin else _AS_USER
    return ["unshare", "--mount", "sh", "-ec", _ENTER, "", install(), config, *user, "--no-new-privs", *command]


def write_config(folder, files):
    folder.chmod(0o777)  # as an emptyDir
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o644)
    return folder


def nft_command():
    """The image's nft. It needs no mounts, and so is quick enough for every call."""
    root = install()
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / "usr/sbin/nft"]
