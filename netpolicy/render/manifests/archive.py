"""A server's config files as the body of a ConfigMap: plain text, or one archive where the text would not fit."""

import base64
import io
import tarfile

from netpolicy.render.layout import MAX_OBJECT_BYTES, Manifest

ARCHIVE = "config.tar.xz"


def config_body(files: dict[str, str]) -> Manifest:
    if stored_bytes({"data": files}) <= MAX_OBJECT_BYTES:
        return {"data": files}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=2) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content := text.encode())
            archive.addfile(member, io.BytesIO(content))
    return {"binaryData": {ARCHIVE: base64.b64encode(packed.getvalue()).decode()}}


def config_files(config_map: Manifest) -> dict[str, str]:
    """The reverse of `config_body`. An archive that cannot be read holds no files."""
    if ARCHIVE not in config_map.get("binaryData", {}):
        return dict(config_map.get("data", {}))
    try:
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(config_map["binaryData"][ARCHIVE]))) as archive:
            return {m.name: file.read().decode(errors="replace") for m in archive if (file := archive.extractfile(m))}
    except tarfile.TarError:
        return {}


def stored_bytes(config_map: Manifest) -> int:
    """As the API server counts them."""
    text = sum(len(value.encode()) for value in config_map.get("data", {}).values())
    return text + sum(len(base64.b64decode(value)) for value in config_map.get("binaryData", {}).values())
