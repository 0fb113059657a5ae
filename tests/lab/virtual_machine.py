"""Debian's own kernel under qemu, with cgroup v2 alone, whatever this machine has.

The guest has no network device. It is emulated, so it needs no KVM, and its root is this machine's, read-only.
"""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

from tests.lab import REPOSITORY, tools
from tests.lab.cache import cached, run

# What mounting the root takes, each after those that it needs.
MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
)
# The kernel passes $script on from its command line. The groups are those that systemd makes for a login.
INIT = f"""#!/busybox sh
set -e
/busybox --install -s /
export PATH=/
for module in {" ".join(MODULES)}; do insmod /$module.ko; done
mkdir /machine
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 machine /machine
cd /machine
mount -t proc none proc
mount -t sysfs none sys
mount -t devtmpfs none dev
mount -t tmpfs none run
mount -t cgroup2 -o nsdelegate,memory_recursiveprot none sys/fs/cgroup
echo +cpu +memory +pids > sys/fs/cgroup/cgroup.subtree_control
mkdir -p sys/fs/cgroup/user.slice/user-0.slice/session-1.scope
echo 0 > sys/fs/cgroup/user.slice/user-0.slice/session-1.scope/cgroup.procs
exec switch_root /machine /bin/sh "$script"
"""
# The second serial port keeps the command's output apart from the kernel's. Changing its mode waits until all is sent.
SCRIPT = """export PATH=/usr/sbin:/usr/bin:/sbin:/bin
cd {folder}
{command} > /dev/ttyS1 2>&1
echo "exited with $?" > /dev/ttyS1
stty --file=/dev/ttyS1 sane
echo b > /proc/sysrq-trigger
"""


def install():
    """qemu's program, and a folder with its firmware, the kernel and an initramfs. Nothing is added to /boot."""
    qemu = tools.debian("qemu-system-x86")

    def build(folder):
        run("apt-get", "update")  # a kernel leaves the archive soon after the next one comes
        kernel = run("apt-cache", "depends", "linux-image-amd64").split("Depends:")[1].split()[0]
        version = run("dpkg-deb", "--field", next(qemu.glob("*.deb")), "Version").strip()
        packages = (kernel, "busybox-static", f"qemu-system-common={version}", "qemu-system-data", "seabios")
        with tempfile.TemporaryDirectory() as scratch:
            files = Path(scratch)
            run("apt-get", "download", *packages, cwd=files)
            for archive in list(files.glob("*.deb")):
                run("dpkg", "--extract", archive, files)
            shutil.copy(next(files.glob("boot/vmlinuz-*")), folder / "kernel")
            for name in ("accel-tcg-x86_64.so", "bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin"):
                shutil.copy(next(files.rglob(name)), folder)
            _pack_initramfs(files, folder / "initramfs")

    pins = [INIT, str(qemu)]
    return qemu / "usr/bin/qemu-system-x86_64", cached("virtual-machine", pins, build, "unpacking Debian's kernel")


def _pack_initramfs(files, archive):
    root = files / "initramfs"
    root.mkdir()
    for file in (files / "bin/busybox", *(next(files.rglob(f"{module}.ko")) for module in MODULES)):
        shutil.copy(file, root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    names = "\n".join(file.name for file in root.iterdir())
    run(root / "busybox", "cpio", "-o", "-H", "newc", "-F", archive, input=names, cwd=root)


def run_on_cgroup_v2(*command):
    """Boot, run a program in the repository as root, and return what it printed. A failure raises with all output."""
    qemu, parts = install()
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # not under /run, which the guest covers
        script, output = Path(scratch, "script"), Path(scratch, "output")
        script.write_text(SCRIPT.format(folder=shlex.quote(str(REPOSITORY)), command=shlex.join(command)))
        console = run(
            qemu,
            *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
            *("-accel", "tcg", "-m", "512", "-L", parts),
            *("-kernel", parts / "kernel", "-initrd", parts / "initramfs"),
            *("-append", f"console=ttyS0 quiet panic=-1 script={script}"),
            *("-virtfs", "local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap"),
            *("-serial", "stdio", "-serial", f"file:{output}"),
            env=os.environ | {"QEMU_MODULE_DIR": str(parts)},
            input="",
            timeout=600,
        )
        printed = output.read_text()
    if not printed.endswith("exited with 0\n"):
        raise RuntimeError(f"{command[0]} failed in the virtual machine:\n{printed}{console}")
    return printed.removesuffix("exited with 0\n")
